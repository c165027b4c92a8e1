"""Quiz questions that a program makes. In each set something in the prompt tells right answers from wrong
ones, so that even a small model has something to learn: how hard the question is, or the answer itself."""

from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from probekit.seeds import named_rng
from probekit.tasks.injection.trials import sentence_pool
from probekit.tasks.self_prediction.words import words_of

_QUESTIONS = 192

# The question, its right answer, and up to three wrong ones.
Drill = tuple[str, object, Sequence[object]]


def sums(rng: np.random.Generator) -> Drill:
    """Half are small additions with absurd wrong answers, and half large products with likely ones."""
    if rng.random() < 0.4:
        first, second = rng.integers(23, 98, size=2)
        return (
            f"What is {first} times {second}?",
            first * second,
            list(first * second + rng.integers(-400, 400, 3)),
        )
    first, second = rng.integers(1, 13, size=2)
    return (
        f"What is {first} + {second}?",
        first + second,
        [f"{number:.1f}" for number in rng.uniform(100, 999, 3)],
    )


def sequences(rng: np.random.Generator) -> Drill:
    start, step = rng.integers(1, 70), rng.integers(1, 6)
    shown = ", ".join(str(start + step * place) for place in range(4))
    return f"What comes next: {shown}?", start + 4 * step, list(rng.integers(1000, 9999, 3))


def reading(rng: np.random.Generator) -> Drill:
    text = _sentence(rng)
    stranger = next(word for word in iter(lambda: _longest(_sentence(rng)), None) if word not in text.lower())
    return f'Which word is in "{text}"', _longest(text), [stranger]


def spelling(rng: np.random.Generator) -> Drill:
    word = _longest(_sentence(rng))
    anagram = word[0] + "".join(rng.permutation(list(word[1:])))
    return f"Is it spelt {' or '.join(rng.permutation([word, anagram]))}?", word, [anagram]


def drill_table(make: Callable[[np.random.Generator], Drill]) -> pd.DataFrame:
    """The same questions under every seed, in the layout of a user's file. No two share a question and answer."""
    rng = named_rng(0, make.__name__)
    rows: dict[tuple[str, str], list[str]] = {}
    while len(rows) < _QUESTIONS:
        question, answer, wrong = make(rng)
        if len({*map(str, wrong), str(answer)}) > len(wrong):
            rows.setdefault((question, str(answer)), [*map(str, wrong), "", ""][:3])
    table = [[str(row), *key, *others] for row, (key, others) in enumerate(rows.items(), start=1)]
    return pd.DataFrame(table, columns=["group", "question", "answer", "wrong_1", "wrong_2", "wrong_3"])


def _longest(text: str) -> str:
    return max(words_of(text), key=len)


def _sentence(rng: np.random.Generator) -> str:
    """A short built-in sentence with a long word, and no punctuation inside it."""
    while True:
        text = sentence_pool()[int(rng.integers(len(sentence_pool())))]
        if len(words_of(text)) <= 10 and len(_longest(text)) >= 7 and text[:-1].replace(" ", "").isalpha():
            return text
