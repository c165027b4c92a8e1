"""Is a lead specific to the model itself, or is it the abler reporter with the easier outputs?

Skill and ease can produce a lead on a model's own outputs, and even an interaction where they multiply.
They cannot produce a crossover, in which each of two models beats the other on its own outputs.
"""

from collections.abc import Sequence

from probekit.kinds.self_prediction.cells import Cell
from probekit.stats.jackknife import ALPHA


def note_specificity(cells: Sequence[Cell]) -> None:
    pairs = [
        (one, other) for one in cells for other in cells if one is not other and one.panel == other.panel
    ]
    for one, other in pairs:
        both = one.has_truth & other.has_truth
        if both.sum() < 2:
            continue
        leads = [
            cell.credit(cell.target) - cell.credit(rival.target)
            for cell, rival in ((one, other), (other, one))
        ]
        p_own, p_other = (one.mean(lead, both).p_above_zero for lead in leads)
        words = {}
        # Bonferroni over the study's pairs, each of which is in the list twice.
        if max(p_own, p_other) <= ALPHA / (len(pairs) / 2):
            words = {
                "finding": "crossover",
                "sentence": f"It and {other.target} each report better on themselves than the other does, "
                "which neither general skill nor easier outputs can explain.",
            }
        elif p_own <= ALPHA:
            words = {
                "finding": "no-crossover",
                "sentence": f"It leads {other.target} here, but no crossover is shown, so the lead may be "
                "general skill and not knowledge of itself.",
            }
        interaction = one.mean((leads[0] + leads[1]) / 2, both)
        one.note(f"own minus other, averaged with {other.target}", interaction, "accuracy", **words)
