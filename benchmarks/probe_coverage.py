"""How often the 95% intervals of `probe` hold the saved probe's true performance, on simulated data.

    python benchmarks/probe_coverage.py [--tables 200]

The truth is measured on 20,000 fresh rows. "too high" is the share of tables whose whole held-out interval
lies above it: with no signal, a false finding.
"""

import argparse
import logging
from dataclasses import dataclass

import numpy as np
from sklearn.metrics import r2_score, roc_auc_score

from probekit.api.probing import probe
from probekit.seeds import named_rng

WIDTH = 30


@dataclass(frozen=True)
class Setting:
    signal: float
    groups: int = 200
    siblings: int = 1
    shares: tuple[float, ...] = (0.5, 0.5)
    layers: int = 1

    def draw(self, groups: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Siblings share their label and most of their noise. No `shares` means a continuous target."""
        group = np.repeat(np.arange(groups), self.siblings)
        X = 0.8 * rng.standard_normal((groups, WIDTH))[group] + 0.6 * rng.standard_normal((len(group), WIDTH))
        if self.shares:
            y = np.searchsorted(np.cumsum(self.shares), (np.arange(groups) + 0.5) / groups)[group]
            return X + self.signal * np.eye(WIDTH)[y], y, group
        y = rng.standard_normal(groups)[group]
        return X + self.signal * np.outer(y, np.eye(WIDTH)[0]), y, group


SETTINGS = {
    "no signal": Setting(0),
    "no signal, best of 4 layers": Setting(0, layers=4),
    "no signal, 20 groups of 10": Setting(0, groups=20, siblings=10),
    "weak signal": Setting(0.5),
    "strong signal": Setting(2),
    "siblings, 60 groups of 4": Setting(1, groups=60, siblings=4),
    "classes 85:15": Setting(1, shares=(0.85, 0.15)),
    "three classes": Setting(1, shares=(0.5, 0.3, 0.2)),
    "continuous, no signal": Setting(0, shares=()),
    "continuous, with siblings": Setting(1, groups=100, siblings=2, shares=()),
}


def true_value(scores: np.ndarray, y: np.ndarray, setting: Setting) -> float:
    if not setting.shares:
        return r2_score(y, scores)
    return roc_auc_score(y if scores.ndim == 1 else np.eye(scores.shape[1])[y], scores)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tables", type=int, default=200)
    tables = parser.parse_args().tables
    logging.disable(logging.WARNING)
    print(f"{'setting':<30}{'held-out':>9}{'test set':>9}{'too high':>9}{'width':>7}")
    for name, setting in SETTINGS.items():
        rng, outcomes = named_rng(0, name), []
        fresh, fresh_y, _ = setting.draw(20_000 // setting.siblings, rng)
        for seed in range(tables):
            (X, y, groups), (other, other_y, _) = (setting.draw(setting.groups, rng) for _ in range(2))
            noise = range(2, setting.layers + 1)
            result = probe(
                {1: X} | {layer: rng.standard_normal(X.shape) for layer in noise},
                y,
                groups=groups,
                test=({1: other} | {layer: rng.standard_normal(X.shape) for layer in noise}, other_y),
                test_groups=groups + setting.groups,
                seed=seed,
                jobs=1,
            )
            truth = true_value(result.probes[result.best_layer].score(fresh), fresh_y, setting)
            held, test = result.table[result.table["probe"] == "best layer"].itertuples()
            covered = [row.low <= truth <= row.high for row in (held, test)]
            outcomes.append([*covered, held.low > truth, held.high - held.low])
        print("{:<30}{:>9.1%}{:>9.1%}{:>9.1%}{:>7.2f}".format(name, *np.mean(outcomes, axis=0)), flush=True)


if __name__ == "__main__":
    main()
