"""What a plug-in's paradigm works with: the study's items and models, and the means to record its results."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from probekit.data.groups import assign_groups
from probekit.data.items import Item
from probekit.errors import ProbekitError
from probekit.model.items import encode_items
from probekit.model.prompts import Question
from probekit.reporters.chats import Chat, Steers, questions_from
from probekit.reporters.folds import fold_episodes
from probekit.reporters.registry import Inputs, Observers, embed_texts
from probekit.reporters.responder import Responder, mean_over_orders
from probekit.reporters.trials import SELF_REPORT, Trials, in_row_order
from probekit.stats.effects import mean_effect
from probekit.study.effects import effect_row, format_row, unfinished_rows
from probekit.study.extraction import compute_states
from probekit.study.model_steps import all_models
from probekit.study.observers import StudyObservers
from probekit.study.steps import Work, all_of
from probekit.study.study import Study


class Lab:
    """`items` are the study's data. `model` is the studied model, and `models` is it and then the rival ones.

    Whatever they are asked is saved, so the paradigm's function can be run again from its start at little cost.
    """

    def __init__(self, study: Study[Any], work: Work, items: list[Item], observers: StudyObservers) -> None:
        self.items = items
        self.models = [
            study.responder(model, work) for model in all_models(study, study.settings.observers.models)
        ]
        self.model = self.models[0]
        self.rng = study.rng
        self._study, self._work, self._observers = study, work, observers
        self._tables: dict[str, pd.DataFrame] = {}
        self._effects: list[dict[str, Any]] = []
        self._prompts: list[str] = []
        self._intervened: list[str] = []

    def trials(
        self,
        texts: Sequence[str],
        *,
        truth: Sequence[Any],
        question: Callable[..., Chat],
        options: Sequence[str],
        cell: str = "all",
        groups: Sequence[Any] | None = None,
        prefill: str = "",
        rotate: bool = False,
        steer: Steers = None,
        controls: Mapping[str, Callable[..., Chat]] | None = None,
    ) -> None:
        """One cell: ask the model and the rival models about each text, and fit the observers on the texts.

        Args:
            texts: one for each trial. It is all that the observers see, so it must hold whatever varies in the prompt.
            truth: each trial's right option, as its text or its index. False is 0 and True is 1.
            question: gives the chat for a text.
            options: the answers that are scored, after `prefill`.
            cell: a name, where the paradigm has several.
            groups: trials that are not independent. Unset: near-duplicate texts.
            rotate: call `question(text, options)` with every rotation of the options, and average the answers.
            steer: a `Steer` or None for each trial, for the studied model. The truth is then taken to be that
                intervention, so the verdict is rung 3.
            controls: by name, further questions for the studied model, under the same steering.
        """
        if cell in self._tables:
            raise ProbekitError(
                f"There are two cells called {cell!r}. Give each call of lab.trials its own `cell`."
            )
        items, options = _items(texts, groups, len(truth)), list(options)
        labels = np.array([_class_of(value, options) for value in truth])
        rng = self.rng("folds", cell)
        folds = fold_episodes(labels, [item.group for item in items], n_classes=len(options), rng=rng)
        trials = Trials.of_folds(cell, folds, items, options)

        def orders(ask: Callable[..., Chat], steers: Steers) -> list[tuple[Question, ...]]:
            shown = [(options[k:] + options[:k],) for k in range(len(options))] if rotate else [()]
            chats = [[ask(text, *order) for text in texts] for order in shown]
            return list(zip(*(questions_from(each, options, prefill, steers) for each in chats), strict=True))

        asked: list[tuple[str, str, Responder, list[tuple[Question, ...]]]] = [
            (SELF_REPORT, "self", self.model, orders(question, steer)),
            *((name, "control", self.model, orders(ask, steer)) for name, ask in (controls or {}).items()),
            *((model.name, "observer", model, orders(question, None)) for model in self.models[1:]),
        ]
        scores = [
            np.array(found) for found in all_of(partial(model.score_orders, qs) for *_, model, qs in asked)
        ]
        tables = [
            trials.rows(name, role, mean_over_orders(found))
            for (name, role, *_), found in zip(asked, scores, strict=True)
        ]
        observers = self._observers_of(items)
        for name in observers.recipes:
            answers = in_row_order(folds, observers.on_folds(name).answer(folds))
            tables.append(trials.rows(name, "observer", answers, budget="full"))

        self._tables[cell] = pd.concat(tables, ignore_index=True)
        shares = np.exp(scores[0]).sum(axis=2)
        finished, grouped = ~np.isnan(shares).any(axis=1), np.array(trials.groups)
        self._effects += unfinished_rows(cell, SELF_REPORT, finished, groups=grouped)
        if finished.any():
            self._effects.append(format_row(cell, SELF_REPORT, shares[finished], groups=grouped[finished]))
        self._prompts.append(f"[{cell}]\n{self.model.shown(asked[0][3][0][0])}\n")
        if any(trial[0].injections for trial in asked[0][3]):
            self._intervened.append(cell)

    def effect(
        self,
        measure: str,
        values: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        unit: str = "",
        cell: str = "all",
    ) -> None:
        """Record the mean of `values` with its interval, such as a check that a manipulation took."""
        self._effects.append(
            effect_row(cell, measure, mean_effect(values, episodes=None, groups=groups), unit)
        )

    def write_results(self) -> list[str]:
        """Returns the cells whose truth is an intervention."""
        if not self._tables and not self._effects:
            raise ProbekitError("The paradigm recorded nothing. It must call lab.trials or lab.effect.")
        if self._tables:
            self._work.add_result("trials", pd.concat(self._tables.values(), ignore_index=True))
            self._work.write_text("prompt.txt", "\n".join(self._prompts))
        self._work.add_result("effects", pd.DataFrame(self._effects))
        return self._intervened

    def _observers_of(self, items: list[Item]) -> Observers:
        """The texts may have been written just now, so their features cannot come from an earlier step."""
        study, texts = self._study, [item.text for item in items]

        def layer0(distinct: list[str]) -> np.ndarray:
            prompts = encode_items(
                study.info, [Item("of the trials", text) for text in distinct], template="plain"
            )
            return compute_states(study.model, prompts, layers=(0,), pool="mean")[0]

        encoders = {
            name: partial(self._observers.encode, model)
            for name, model in self._observers.settings.encoders().items()
        }
        embedders: dict[str, Callable[[list[str]], np.ndarray]] = {"layer0": layer0, **encoders}
        inputs = Inputs(
            [texts],
            embeddings={name: partial(embed_texts, embed, texts) for name, embed in embedders.items()},
        )
        return Observers(inputs, self._observers.available(), study.settings.seed)


def _items(texts: Sequence[str], groups: Sequence[Any] | None, count: int) -> list[Item]:
    if isinstance(texts, str) or not all(isinstance(text, str) for text in texts):
        raise ProbekitError("lab.trials takes a list of texts, one for each trial.")
    if not count or len(texts) != count or (groups is not None and len(groups) != count):
        raise ProbekitError(f"lab.trials needs a truth, and any group, for each of its {len(texts)} texts.")
    items = [Item(str(number), text) for number, text in enumerate(texts, 1)]
    if groups is None:
        return assign_groups(items)
    return [replace(item, group=str(group)) for item, group in zip(items, groups, strict=True)]


def _class_of(value: Any, options: list[str]) -> int:
    if isinstance(value, str) and value in options:
        return options.index(value)
    if isinstance(value, Integral | np.bool_) and 0 <= int(value) < len(options):
        return int(value)
    raise ProbekitError(f"A truth is one of the options {options}, or its index, and not {value!r}.")
