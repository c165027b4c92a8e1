"""An audit's labels, and the models that report on them."""

from probekit.kinds.biofeedback.settings import BiofeedbackSettings
from probekit.study.model_steps import all_models
from probekit.study.study import Study
from probekit.tasks.feedback.design import FeedbackDesign


class Design(FeedbackDesign[BiofeedbackSettings]):
    def __init__(self, study: Study[BiofeedbackSettings]) -> None:
        settings = study.settings
        self.reporters = all_models(study, settings.observers.models)
        targets = self.reporters if settings.observers.crossed else self.reporters[:1]
        super().__init__(
            study, settings.episodes, targets=targets, observers=settings.observers, pool=settings.labels.pool
        )
