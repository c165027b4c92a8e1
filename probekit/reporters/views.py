"""Features that anyone who sees only the input could compute. `fit` marks the rows that set their scale."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from probekit.data.items import Item
from probekit.probes.features import standardiser, text_features


def input_text(item: Item) -> str:
    """All that the model reads of an item, and its span again, since that is part of the input too."""
    whole = item.whole_text
    return whole if item.span is None else f"{whole}\n{item.text[slice(*item.span)]}"


def standardised(values: np.ndarray, fit: np.ndarray) -> np.ndarray:
    return standardiser(values[fit])(values)


def length_view(items: Sequence[Item], fit: np.ndarray) -> np.ndarray:
    def lengths(item: Item) -> list[int]:
        start, stop = item.span or (0, len(item.text))
        return [len(input_text(item)), len(input_text(item).split()), stop - start, start]

    counts = np.array([lengths(item) for item in items], dtype=np.float64)
    return standardised(np.hstack([counts, np.log1p(counts)]), fit)


def tfidf_view(items: Sequence[Item], fit: np.ndarray) -> sparse.csr_array:
    texts = [input_text(item) for item in items]
    return text_features([texts[row] for row in np.flatnonzero(fit)], vocabulary_texts=texts)(texts)
