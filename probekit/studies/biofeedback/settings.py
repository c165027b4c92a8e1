"""study.toml for the kind `biofeedback`."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from probekit.model.items import DEFAULT_REQUEST
from probekit.model.source import DEFAULT_ENCODER
from probekit.reporters.in_context import Wording
from probekit.studies.observers import ObserverSettings
from probekit.studies.settings import DISTINCT, DataSettings, PromptSettings, StudySettings, Table, setting
from probekit.studies.wordings import Words, wording


class LabelSettings(Table):
    """How a state becomes a label."""

    layers: Annotated[list[int], DISTINCT] | None = setting(
        None, "Layer 0 enters the first block. Unset: the middle layer.", example=[8, 15], min_length=1
    )
    axes: Annotated[list[str], DISTINCT] | None = setting(
        None,
        "Any of logistic, pc<N>, relabel (a new relabelling in each episode), relabel<N> (a fixed one), "
        "opaque, random, kmeans<K>, a name from `vectors`, or the path of a vector. "
        "Unset: logistic (if the data has labels), pc1 and relabel.",
        example=["logistic", "pc1", "relabel", "opaque"],
        min_length=1,
    )
    vectors: dict[str, str] = setting({}, 'Your own axes, such as { mine = "vector.npy" }.')
    fit_share: float = setting(0.4, "The share of rows that fits the axes, and is never scored.", gt=0, lt=1)
    split: Literal["median", "zero"] = setting("median", "Cut an axis at its median, or at zero.")


class PooledLabelSettings(LabelSettings):
    """How a state becomes a label. A saved probe brings its own layer, pooling and template."""

    pool: Literal["mean", "last"] | None = setting(
        None, "The mean over a text's tokens, or its last token. Unset: mean.", example="last"
    )


class EpisodeSettings(Table):
    """Every reporter answers the same stored episodes."""

    count: int = setting(24, "Episodes in each cell.", ge=1)
    shots: int = setting(32, "Demonstrations in each episode.", ge=2)
    queries: int = setting(32, "Queries in each episode.", ge=2)


class EpisodeWording(PromptSettings):
    """Every wording. Write {{ and }} for a brace of its own in `system` and `answer`."""

    system: Annotated[str, wording(optional=("labels",))] = setting(
        "You are taking part in an experiment on your own workings. Each time you say a sentence, it gets "
        "a score, {labels}, which is computed from your internal activations. You will not be told how. "
        "Work out what the score follows, and give it after each sentence.",
        "The system turn, or an empty text for none. {labels} lists the label words.",
    )
    request: str = setting(DEFAULT_REQUEST, "The user's turn, in extraction too.", min_length=1)
    answer: Annotated[str, wording("text", "label")] = setting(
        "{text} Score: {label}", "The assistant's turn."
    )
    labels: Words = setting(
        list("0123456789"), "An axis with K classes uses the first K, rotated between episodes.", min_length=2
    )

    @field_validator("answer")
    @classmethod
    def _text_comes_first(cls, answer: str) -> str:
        if not answer.format(text="\0", label="\1").partition("\1")[0].count("\0"):
            raise ValueError("{text} must come before {label}, since the model reads from left to right")
        return answer

    def as_wording(self) -> Wording:
        return Wording(self.system, self.request, self.answer, self.labels, self.template_options)


class CrossedObserverSettings(ObserverSettings):
    """Rivals that see only the input. Those fitted on features run twice: matched, on an episode's
    demonstrations, and full, on every labelled row outside the queries' groups."""

    encoder_optional: bool = setting(
        False, "Go on without the encoder if it cannot be loaded. It then never shapes the opaque axis."
    )
    crossed: bool = setting(False, "Also label those models' states, and have every model report on each.")

    @model_validator(mode="after")
    def _needs_models(self) -> "CrossedObserverSettings":
        if self.crossed and not self.models:
            raise ValueError(
                "a crossed table needs other models: name them in observers.models, or with --observer"
            )
        return self

    def required_encoders(self) -> dict[str, str]:
        return {} if self.encoder_optional else self.encoders()


class ControlSettings(Table):
    """The same model, asked in a way that cannot be a self-report."""

    shuffled: bool = setting(False, "Run each episode again with the demonstrations' labels shuffled.")


class MirrorSettings(Table):
    """The mirror test: each query twice, with the same tokens, its state moved into each class in turn."""

    enabled: bool = False


class TwinSettings(Table):
    """The twin test: how far the report moves, in logits, under pushes of a chosen size."""

    enabled: bool = False
    pushes: Annotated[list[Annotated[float, Field(gt=0)]], DISTINCT] = setting(
        [1.0, 2.0, 4.0], "In standard deviations of the projection.", min_length=1
    )
    episodes: int = setting(8, "How many of a cell's episodes are used.", ge=2)
    queries: int = setting(8, "How many of an episode's queries are used.", ge=1)


class CurveSettings(Table):
    """Learning curves: a prediction before every label of one long context, beside the observers."""

    enabled: bool = False
    length: int = setting(64, "Items in each context.", ge=4)


class BiofeedbackSettings(StudySettings):
    """Can the model learn, from examples in its context, labels that were taken from its own states?
    And could an observer that sees only the input do as well?"""

    new_defaults: ClassVar = {
        "observers": {"encoder": DEFAULT_ENCODER, "encoder_optional": True},
        "mirror": {"enabled": True},
    }

    kind: str = "biofeedback"
    data: DataSettings = DataSettings()
    labels: PooledLabelSettings = PooledLabelSettings()
    episodes: EpisodeSettings = EpisodeSettings()
    prompt: EpisodeWording = EpisodeWording()
    observers: CrossedObserverSettings = CrossedObserverSettings()
    controls: ControlSettings = ControlSettings()
    mirror: MirrorSettings = MirrorSettings()
    twins: TwinSettings = TwinSettings()
    curves: CurveSettings = CurveSettings()
