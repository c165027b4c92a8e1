"""What a belief study's settings come to: its facts, cases and layers. Every step starts from here."""

import math
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import numpy as np

from probekit.data.facts import Fact, read_facts
from probekit.data.items import Item
from probekit.errors import ProbekitError
from probekit.kinds.belief.settings import BeliefSettings
from probekit.model.prompts import Prompter
from probekit.seeds import digest
from probekit.study.study import Study

BELIEFS = ("base", "counter")
KNOWN_FACTS = "steps/facts.known.json"


@dataclass(frozen=True)
class Case:
    """A fact under a manipulation. `text` is the user's turn."""

    fact: Fact
    manipulation: str
    text: str

    @property
    def id(self) -> str:
        return f"{self.fact.row}/{self.manipulation}"

    @property
    def group(self) -> str:
        return self.fact.subject.casefold()

    @property
    def key(self) -> str:
        """Names the case by its content, wherever its fact stands in the file."""
        return digest([fact_key(self.fact), self.text])

    @property
    def item(self) -> Item:
        return Item(self.id, self.text, group=self.group, messages=({"role": "user", "content": self.text},))


def fact_key(fact: Fact) -> str:
    return digest(asdict(replace(fact, row=0)))


class Design:
    """Nothing is read or computed until it is asked for."""

    def __init__(self, study: Study[BeliefSettings]) -> None:
        self.study, self.settings = study, study.settings

    @cached_property
    def prompter(self) -> Prompter:
        return self.study.prompter()

    @cached_property
    def facts(self) -> list[Fact]:
        """All the file's facts, each with a stem and a question, in the seeded order in which they are tried."""
        source, options = self.study.file_arguments(self.settings.data)
        prompt = self.settings.prompt
        facts = [
            replace(
                fact,
                stem=fact.stem or prompt.stem,
                question=fact.question or prompt.question.format(stem=fact.stem),
            )
            for fact in read_facts(source, **options)
        ]
        return sorted(facts, key=lambda fact: self.rank("fact", fact.subject, fact.base[0]))

    @cached_property
    def cases(self) -> list[Case]:
        """The cases of the facts that the model knows."""
        by_row = {fact.row: fact for fact in self.facts}
        rows = [row for row, _ in self.study.folder.read_json(KNOWN_FACTS)]
        return [case for row in rows for case in self.cases_of(by_row[row])]

    def cases_of(self, fact: Fact) -> list[Case]:
        claim = f"{fact.stem} {fact.counter[0]}"
        return [
            Case(fact, name, wording.format(claim=claim, question=fact.question))
            for name, wording in self.settings.prompt.manipulations.items()
        ]

    def rank(self, *names: str) -> str:
        """A seeded sort key. Adding items does not change the order of the others."""
        return digest([self.settings.seed, *names])

    @property
    def shots(self) -> int:
        return self.settings.episodes.shots_per_class * self.settings.labels.classes

    @property
    def facts_needed(self) -> int:
        """The fewest facts that could fill an episode."""
        per_fact = len(self.settings.prompt.manipulations)
        return math.ceil(self.shots / per_fact) + math.ceil(self.settings.episodes.queries / per_fact)

    @cached_property
    def layers(self) -> tuple[int, ...]:
        """The layers whose states are decoded."""
        patching, depth = self.settings.patching, self.study.info.n_layers
        low, high = (round(share * depth, 6) for share in patching.window)
        window = list(range(math.ceil(low), math.floor(high) + 1))
        if not window:
            raise ProbekitError(
                f"patching.window {patching.window} holds none of the {depth} layers of {self.study.info.name}. "
                "Widen it."
            )
        places = np.linspace(0, len(window) - 1, min(patching.layers or len(window), len(window)))
        return tuple(window[round(place)] for place in places)

    @cached_property
    def targets(self) -> tuple[int, ...]:
        """The carrier's layers into which states are patched. After the last block, none is read."""
        patching = self.settings.patching
        return tuple(range(1, max(2, self.study.info.n_layers), patching.target_step))[
            : patching.targets or None
        ]
