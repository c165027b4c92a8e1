"""Makes a kind of study from one function: its parameters become settings, and its body one step."""

import inspect
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, ClassVar, get_type_hints

from pydantic import create_model

from probekit.data.groups import assign_groups
from probekit.data.items import Item, read_items
from probekit.errors import ProbekitError
from probekit.kinds.paradigm.lab import Lab
from probekit.store.study import PARADIGM
from probekit.study.items import ITEMS, records_step
from probekit.study.model_steps import all_models
from probekit.study.observers import WITH_DEFAULT_ENCODER, ObserverSettings, StudyObservers
from probekit.study.plugins import code_digest
from probekit.study.settings import DataSettings, StudySettings, Table, ThinkingPromptSettings
from probekit.study.steps import Step, Work
from probekit.study.study import Kind, Preview, Study


class ParadigmSettings(StudySettings):
    new_defaults: ClassVar = {"observers": WITH_DEFAULT_ENCODER}

    data: DataSettings = DataSettings()
    prompt: ThinkingPromptSettings = ThinkingPromptSettings()
    observers: ObserverSettings = ObserverSettings()


class Design:
    def __init__(self, function: Callable[..., None], question: str, code: str, study: Study[Any]) -> None:
        self.study, self.settings = study, study.settings
        self._function, self._question, self._code = function, question, code
        # The trials' texts are not known yet. Encoding one item shows whether an encoder can be loaded.
        self._observers = StudyObservers(study, self.settings.observers, lambda: self.items[:1])

    @cached_property
    def items(self) -> list[Item]:
        source, options = self.study.file_arguments(self.settings.data)
        return assign_groups(read_items(source, **options))

    def steps(self) -> list[Step]:
        earlier = [records_step(ITEMS, lambda: self.items), *self._observers.encoder_steps([ITEMS])]
        used = self.settings.model_dump(include={"kind", "seed", "parameters", "prompt"})
        models = all_models(self.study, self.settings.observers.models)
        settings = [used, self._observers.step_settings(), [model.short_name for model in models]]

        def sources() -> list[Any]:
            return [self._code, self._observers.code(), *map(self.study.models.identity, models)]

        after = [step.name for step in earlier]
        return [*earlier, Step("paradigm", "predict", self._run, settings, after, sources, sharded=True)]

    def check(self) -> Preview:
        self._observers.check()
        for model in all_models(self.study, self.settings.observers.models):
            self.study.responder(model)
        return Preview(
            "A plug-in's prompts, and their cost, are known only as it runs.", self.items[0].text, 0, 0
        )

    def _run(self, work: Work) -> None:
        lab = Lab(self.study, work, self.items, self._observers)
        self._function(lab, **dict(self.settings.parameters))
        method = " ".join((inspect.getdoc(self._function) or "").split())
        work.write_json(
            PARADIGM, {"question": self._question, "method": method, "intervened": lab.write_results()}
        )


def kind_of(name: str, question: str, function: Callable[..., None]) -> Kind[Any, Design]:
    parameters, hints = list(inspect.signature(function).parameters.values()), get_type_hints(function)
    if not parameters or any(each.default is each.empty for each in parameters[1:]):
        raise ProbekitError(
            f"The paradigm {name!r} must take the lab, and then only parameters with defaults."
        )
    fields: dict[str, Any] = {each.name: (hints.get(each.name, Any), each.default) for each in parameters[1:]}
    table = create_model("Parameters", __base__=Table, __doc__="The paradigm's own.", **fields)
    own_keys: dict[str, Any] = {"kind": (str, name), "parameters": (table, table())}
    settings = create_model("Settings", __base__=ParadigmSettings, __doc__=question, **own_keys)
    return Kind(
        settings, partial(Design, function, question, code_digest(function)), Design.steps, Design.check
    )
