"""Finds pairs of texts whose word sets overlap, by Jaccard similarity."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
from scipy import sparse

from probekit.seeds import named_rng

# Thai, Lao, Myanmar, Khmer, kana and Han are written without spaces.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\U00020000-\U0003ffff"
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
_ASCII_WORD = re.compile(r"\w+", re.ASCII)

_EXHAUSTIVE_WORK = 1e9
_BATCH_CELLS = 2_000_000
_ROUNDS = 48
_KEY_WORDS = 24
_SORT_DEPTH = 6


class Pairs(NamedTuple):
    first: np.ndarray
    second: np.ndarray
    percent: np.ndarray  # Jaccard similarity, rounded down

    def at_least(self, percent: int) -> "Pairs":
        keep = self.percent >= percent
        return Pairs(self.first[keep], self.second[keep], self.percent[keep])


def word_set(text: str) -> set[str]:
    """The text's words, whatever their case. Scripts without spaces give pairs of characters."""
    if text.isascii():
        return set(_ASCII_WORD.findall(text.lower()))
    text = unicodedata.normalize("NFKC", text).casefold()
    runs = _UNSPACED_RUN.findall(text)
    bigrams = {run[at : at + 2] for run in runs for at in range(max(1, len(run) - 1))}
    return bigrams.union(_word_pattern().findall(_UNSPACED_RUN.sub(" ", text)))


@cache
def _word_pattern() -> re.Pattern[str]:
    # \w leaves out combining marks, and so would cut Hindi or Arabic words at each vowel sign.
    marks = "".join(char for char in map(chr, range(0x300, 0x10000)) if unicodedata.category(char)[0] == "M")
    return re.compile(rf"\w[\w{marks}]*")


def word_matrix(texts: Sequence[str]) -> sparse.csr_array:
    """(texts, words), with 1 where the text holds the word."""
    vocabulary: dict[str, int] = {}
    indices: list[int] = []
    ends = [0]
    for text in texts:
        indices += [vocabulary.setdefault(word, len(vocabulary)) for word in sorted(word_set(text))]
        ends.append(len(indices))
    parts = np.ones(len(indices), np.int32), np.array(indices, np.int32), np.array(ends, np.int32)
    words = sparse.csr_array(parts, shape=(len(texts), max(1, len(vocabulary))))
    words.sort_indices()
    return words


def can_compare_all(words: sparse.csr_array) -> bool:
    """Whether `all_pairs` takes only seconds: its work is the number of (pair, shared word) cases."""
    return float(np.square(np.bincount(words.indices), dtype=float).sum()) <= _EXHAUSTIVE_WORK


def all_pairs(words: sparse.csr_array, percent: int) -> Iterator[Pairs]:
    """Every pair that is at least this similar, in batches."""
    sizes = np.diff(words.indptr)
    step = max(64, _BATCH_CELLS // words.shape[0])
    for start in range(0, words.shape[0], step):
        shared = (words[start:] @ words[start : start + step].T).tocoo()
        first, second = shared.row + start, shared.col + start
        similarity = 100 * shared.data // (sizes[first] + sizes[second] - shared.data)
        keep = (similarity >= percent) & (first > second)
        yield Pairs(first[keep], second[keep], similarity[keep])


def likely_pairs(words: sparse.csr_array, percent: int) -> Iterator[Pairs]:
    """Approximate `all_pairs` in O(n log n). Similarities are exact, but pairs may be missed or repeated.

    Each round puts the vocabulary in a random order, sorts the texts by their earliest words in that order,
    and compares neighbours. As in MinHash, the more two texts share, the more often they meet. Rare words
    tend to come first, or else a template's words would decide every sort.
    """
    count, width = words.shape
    sizes = np.diff(words.indptr)
    frequency = np.bincount(words.indices, minlength=width)
    rarity = np.log((count + 1) / np.maximum(1, frequency))
    keys = _sort_keys(words, frequency)
    rng = named_rng(0, "near-duplicates")
    fingerprints = _fingerprints(words, rng)
    for _ in range(_ROUNDS):
        order = _sort_texts(keys, _ranks(rng.exponential(size=width) / rarity))
        first, second = order[:-1], order[1:]
        # Each bit that differs is a word that only one text has, which rules out most pairs cheaply.
        ordered = fingerprints[order]
        unshared = np.bitwise_count(ordered[:-1] ^ ordered[1:]).sum(axis=1, dtype=np.int64)
        possible = unshared * (100 + percent) <= (sizes[first] + sizes[second]) * (100 - percent)
        first, second = first[possible], second[possible]
        shared = np.diff(words[first].multiply(words[second]).indptr)
        similarity = 100 * shared // np.maximum(1, sizes[first] + sizes[second] - shared)
        yield Pairs(first, second, similarity).at_least(percent)


def _ranks(values: np.ndarray) -> np.ndarray:
    ranks = np.empty(len(values), np.int32)
    ranks[np.argsort(values, kind="stable")] = np.arange(len(values))
    return ranks


def _reordered(words: sparse.csr_array, ranks: np.ndarray) -> sparse.csr_array:
    """The matrix with each word moved to the column of its rank."""
    moved = sparse.csr_array((words.data.copy(), ranks[words.indices], words.indptr.copy()), words.shape)
    moved.sort_indices()
    return moved


def _sort_keys(words: sparse.csr_array, frequency: np.ndarray) -> sparse.csr_array:
    """Each text's rarest words, without those that no other text has."""
    ranks = _ranks(np.where(frequency > 1, frequency, np.inf))
    keys = _reordered(words, ranks)
    keys.indices = np.argsort(ranks).astype(np.int32)[keys.indices]
    position = np.arange(keys.nnz) - np.repeat(keys.indptr[:-1], np.diff(keys.indptr))
    keys.data[(position >= _KEY_WORDS) | (frequency[keys.indices] == 1)] = 0
    keys.eliminate_zeros()
    return keys


def _sort_texts(keys: sparse.csr_array, ranks: np.ndarray) -> np.ndarray:
    """The texts in the dictionary order of their lowest ranks."""
    ranked = _reordered(keys, ranks)
    positions = ranked.indptr[:-1] + np.arange(_SORT_DEPTH)[:, None]
    padded = np.append(ranked.indices.astype(np.int64) + 1, 0)
    lowest = padded[np.where(positions < ranked.indptr[1:], positions, -1)]
    return np.lexsort((lowest[::2] << 32 | lowest[1::2])[::-1])


def _fingerprints(words: sparse.csr_array, rng: np.random.Generator) -> np.ndarray:
    """(texts, 8) uint64, with one random bit set for each word."""
    bits = np.zeros((words.shape[0], 512), bool)
    rows = np.repeat(np.arange(words.shape[0]), np.diff(words.indptr))
    bits[rows, rng.integers(512, size=words.shape[1])[words.indices]] = True
    return np.packbits(bits, axis=1).view(np.uint64)
