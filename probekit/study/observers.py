"""The input-only observers that a study can ask for, and the features that they see."""

import logging
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field, model_validator
from sklearn.base import BaseEstimator, is_classifier

from probekit.data.items import Item
from probekit.errors import ProbekitError
from probekit.model.source import DEFAULT_ENCODER, find_source
from probekit.probes.basis import Matrix
from probekit.reporters.episodes import Reporter
from probekit.reporters.observers import Budget, Classifier, LinearProbe, Majority
from probekit.reporters.views import input_text, length_view, standardised, tfidf_view
from probekit.stats.rivals import ENCODER
from probekit.study.extraction import encode_texts
from probekit.study.settings import DISTINCT, ModelList, Table, setting
from probekit.study.steps import Step, Work
from probekit.study.study import Study

log = logging.getLogger(__name__)

_BASIC = ["majority", "length", "tfidf", "layer0"]


class ClassifierSettings(Table):
    estimator: str
    features: Literal["length", "tfidf", "layer0", "encoder"] = "layer0"
    parameters: dict[str, Any] = Field(default_factory=dict)
    name: str | None = None

    @property
    def shown_name(self) -> str:
        return self.name or f"{self.estimator.rpartition('.')[2]} on {self.features}"

    def build(self) -> Any:
        module, _, name = self.estimator.rpartition(".")
        try:
            kind = getattr(import_module(module), name)
            # Checked before it is called: a study.toml must not be able to call just anything.
            if isinstance(kind, type) and issubclass(kind, BaseEstimator):
                estimator = kind(**self.parameters)
                if is_classifier(estimator):
                    return estimator
            cause = "it is not a scikit-learn classifier"
        except (ImportError, AttributeError, ValueError, TypeError) as error:
            cause = str(error)
        raise ProbekitError(
            f"Cannot make the observer {self.estimator!r}: {cause}. Name a classifier in full, such as "
            "sklearn.ensemble.RandomForestClassifier, with parameters that it takes."
        )


class ObserverSettings(Table):
    """Rivals that see only the input."""

    basic: Annotated[list[Literal["majority", "length", "tfidf", "layer0"]], DISTINCT] = setting(
        _BASIC, "Logistic probes, but for the majority.", min_length=1
    )
    encoder: str | Annotated[list[str], DISTINCT] | None = setting(
        None, "A probe on this sentence encoder, or on each of a list.", example=DEFAULT_ENCODER
    )
    classifiers: list[ClassifierSettings] = setting(
        [],
        'Such as [{ estimator = "sklearn.svm.SVC", features = "layer0", parameters = { C = 3.0 } }]. '
        "The features are length, tfidf, layer0 or encoder.",
    )
    models: ModelList = setting(
        [], "Other language models, given the same conversation: names, or tables like [model]."
    )

    @model_validator(mode="after")
    def _check_classifiers(self) -> "ObserverSettings":
        if not self.encoder and any(each.features == ENCODER for each in self.classifiers):
            raise ValueError("a classifier on the features `encoder` needs observers.encoder to be set")
        names = [
            *self.basic,
            *{ENCODER, *self.encoders()},
            "ceiling",
            *(c.shown_name for c in self.classifiers),
        ]
        if len(set(names)) < len(names):
            raise ValueError("two observers have the same name: give each classifier a `name` of its own")
        return self

    def encoders(self) -> dict[str, str]:
        """Each encoder's model, by its observer's name: `encoder`, `encoder 2` and so on."""
        models = [self.encoder] if isinstance(self.encoder, str) else self.encoder or []
        return {f"{ENCODER} {n}" if n > 1 else ENCODER: model for n, model in enumerate(models, 1) if model}

    def required_encoders(self) -> dict[str, str]:
        """Those without which the study stops."""
        return self.encoders()

    def recipes(self, study: Study[Any] | None = None) -> dict[str, ClassifierSettings | None]:
        """The observers that are fitted on features, by name. None is the built-in probe of that name.

        Given the study, those whose encoder it had to skip are left out.
        """
        recipes = dict.fromkeys([*self.basic, *self.encoders()]) | {c.shown_name: c for c in self.classifiers}
        skipped = {name for name in self.encoders() if study and not study.folder.has(_embeddings_file(name))}
        return {name: own for name, own in recipes.items() if (own.features if own else name) not in skipped}

    def check(self, study: Study[Any]) -> None:
        for each in self.classifiers:
            each.build()
        for model in self.required_encoders().values():
            find_source(study.models.locate(model))


def encoder_steps(
    study: Study[Any],
    settings: ObserverSettings,
    items: Callable[[], Sequence[Item]],
    *,
    after: Sequence[str],
) -> list[Step]:
    def step(observer: str, model: str) -> Step:
        location, optional = study.models.locate(model), observer not in settings.required_encoders()

        def run(work: Work) -> None:
            study.models.release()
            texts, device = [input_text(item) for item in items()], study.settings.model.device
            try:
                features = encode_texts(location, texts, cache_dir=study.cache_dir, device=device)
            except (ProbekitError, OSError) as error:
                if not optional:
                    raise
                log.warning(
                    "Going on without the rival %s. A later run adds it if it loads. %s", model, error
                )
            else:
                work.write_array(_embeddings_file(observer), features)

        @cache
        def identity() -> dict[str, Any] | None:
            try:
                return find_source(location).identity()
            except ProbekitError:
                if not optional:
                    raise
                return None

        name = encoder_step_name(observer)
        return Step(name, "extract", run, model if optional else None, after, identity, optional=optional)

    return [step(*entry) for entry in settings.encoders().items()]


def encoder_step_name(observer: str) -> str:
    return observer.replace(ENCODER, "encode").replace(" ", "-")


def _embeddings_file(observer: str) -> str:
    return f"steps/{encoder_step_name(observer)}.npy"


class InputViews:
    """Features of all the items, each made when first asked for. `fit` marks rows that are never scored."""

    def __init__(
        self, study: Study[Any], items: Sequence[Item], fit: np.ndarray, *, layer0: Callable[[], np.ndarray]
    ) -> None:
        self._made: dict[str, Matrix] = {}
        self._makers: Mapping[str, Callable[[], Matrix]] = {
            "length": lambda: length_view(items, fit),
            "tfidf": lambda: tfidf_view(items, fit),
            "layer0": lambda: standardised(layer0(), fit),
        }
        self._study, self._fit, self._seed = study, fit, study.settings.seed

    def view(self, name: str) -> Matrix:
        """A name that is not one of the word-level views is an encoder's."""
        if name not in self._made:
            self._made[name] = self._makers[name]() if name in self._makers else self._encoded(name)
        return self._made[name]

    def _encoded(self, name: str) -> Matrix:
        return standardised(np.load(self._study.path(_embeddings_file(name)), allow_pickle=False), self._fit)

    def observer(
        self, name: str, recipe: ClassifierSettings | None, budget: Budget, *, rows: np.ndarray
    ) -> Reporter:
        """`rows` are the items that the episodes number."""
        if recipe is not None:
            return Classifier(recipe.build(), self.view(recipe.features)[rows], budget, self._seed)
        return (
            Majority(budget) if name == "majority" else LinearProbe(self.view(name)[rows], budget, self._seed)
        )
