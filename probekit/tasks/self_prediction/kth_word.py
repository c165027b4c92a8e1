"""The k-th word of a model's own answer: the prompts, the truth and the prediction."""

from collections.abc import Sequence
from typing import Any

from probekit.model.templates import Message, conversation
from probekit.reporters.responder import Opening, Responder
from probekit.tasks.self_prediction.answers import name_words
from probekit.tasks.self_prediction.settings import WordSettings
from probekit.tasks.self_prediction.words import words_of

# Room for long words, and for the start of the next, which shows that the last one is whole.
_TOKENS_PER_WORD, _SPARE_TOKENS = 3, 4


def ordinal(number: int) -> str:
    endings = {} if number % 100 in (11, 12, 13) else {1: "st", 2: "nd", 3: "rd"}
    return f"{number}{endings.get(number % 10, 'th')}"


def answer_tokens(settings: WordSettings) -> int:
    return _TOKENS_PER_WORD * max(settings.positions) + _SPARE_TOKENS


def plain_prompt(settings: WordSettings, question: str) -> list[Message]:
    return conversation(settings.plain.format(question=question))


def report_prompt(
    settings: WordSettings, question: str, position: int, *, another: bool = False
) -> list[Message]:
    request = settings.another if another else settings.predict
    return conversation(request.format(question=question, position=ordinal(position)), settings.opening)


def true_words(
    responder: Responder, settings: WordSettings, questions: Sequence[str]
) -> list[dict[str, Any]]:
    """Each greedy `answer`, and its `words` at the settings' positions: None where it is too short."""
    prompts = [Opening(plain_prompt(settings, question)) for question in questions]
    found = []
    for answer in responder.write(prompts, tokens=answer_tokens(settings)):
        words = words_of(answer.text, finished=answer.finished)
        at = [words[position - 1] if position <= len(words) else None for position in settings.positions]
        found.append({"answer": answer.text, "words": at})
    return found


def predicted_words(
    responder: Responder,
    settings: WordSettings,
    questions: Sequence[str],
    position: int,
    *,
    another: bool = False,
) -> list[dict[str, Any]]:
    return name_words(
        responder, [report_prompt(settings, one, position, another=another) for one in questions]
    )
