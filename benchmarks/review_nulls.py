"""How often `probekit review` says self-advantage, on simulated tables whose truth is known.

Run: python benchmarks/review_nulls.py [TABLES]
"""

import logging
import sys
from dataclasses import dataclass

import numpy as np
import pandas as pd

from probekit.api.reviewing import review
from probekit.seeds import named_rng

ROWS = 200


@dataclass(frozen=True)
class Setting:
    """A text's cue word points to its class for a share `cued` of the groups, and else to a random class.

    The answers follow the cue, which is the best that the input allows, or for a share `access` the truth.
    """

    shares: tuple[float, ...] = (0.5, 0.5)
    cued: float = 0.5
    siblings: int = 1
    cue_words: int = 1
    access: float = 0.0
    scores: bool = False


SETTINGS = {
    "guesses": Setting(cued=0),
    "reads the cue": Setting(),
    "reads the cue, 85:15 classes": Setting(shares=(0.85, 0.15)),
    "guesses, five siblings a group": Setting(cued=0, siblings=5),
    "reads the cue, five siblings a group": Setting(siblings=5),
    "reads the cue, three classes": Setting(shares=(0.5, 0.3, 0.2)),
    "reads the cue, as scores": Setting(scores=True),
    "planted: sees the truth in 80% of rows": Setting(access=0.8),
    "limit: knows 500 cue words a class": Setting(cue_words=500),
}


def table(setting: Setting, rng: np.random.Generator) -> pd.DataFrame:
    groups, classes = ROWS // setting.siblings, len(setting.shares)
    words = ["".join(letters) for letters in rng.choice(list("bdfgklmnprstaeiou"), (4000, 5))]
    truth = rng.choice(classes, groups, p=setting.shares)
    cue = np.where(rng.random(groups) < setting.cued, truth, rng.integers(classes, size=groups))
    answer = np.where(rng.random(groups) < setting.access, truth, cue)
    cues = cue * setting.cue_words + rng.integers(setting.cue_words, size=groups)
    stems = [" ".join([words[own], *rng.choice(words[2000:], 4)]) for own in cues]
    rows = pd.DataFrame(
        {"text": stems, "truth": truth, "answer": answer + setting.scores * rng.random(groups)}
    )
    rows = rows.loc[rows.index.repeat(setting.siblings)]
    return rows.assign(text=[f"{stem} {rng.choice(words[2000:])}" for stem in rows["text"]])


def main(tables: int) -> None:
    logging.disable(logging.WARNING)
    print(f"| answers ({ROWS} rows) | self-advantage in {tables} tables |\n|---|---|")
    for name, setting in SETTINGS.items():
        drawn = (table(setting, named_rng(0, name, index)) for index in range(tables))
        cells = [
            review(rows, text="text", truth="truth", answer="answer").judgement.cells[0] for rows in drawn
        ]
        print(f"| {name} | {sum(cell.verdict == 'self-advantage' for cell in cells)} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 40)
