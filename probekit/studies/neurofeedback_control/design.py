"""The control task labels its sentences, and draws its episodes, as an audit does."""

import copy
from typing import Any

from probekit.studies.biofeedback.design import Design
from probekit.studies.biofeedback.settings import BiofeedbackSettings, EpisodeSettings, PooledLabelSettings
from probekit.studies.neurofeedback_control.settings import NeurofeedbackSettings
from probekit.studies.study import Study


class ControlDesign(Design):
    """The study as an audit sees it, where an episode's queries are the sentences of implicit control.

    `task` holds the study's own settings.
    """

    def __init__(self, study: Study[NeurofeedbackSettings]) -> None:
        self.task = own = study.settings
        sizes = EpisodeSettings(
            count=own.episodes.count, shots=max(own.episodes.shots), queries=own.control.fixed
        )
        audit: Study[Any] = copy.copy(study)
        audit.settings = BiofeedbackSettings(
            seed=own.seed,
            model=own.model,
            data=own.data,
            labels=PooledLabelSettings(**own.labels.model_dump()),
            episodes=sizes,
            prompt=own.prompt,
        )
        super().__init__(audit)
