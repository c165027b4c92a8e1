"""Which class a free-text answer names. Whatever is in doubt is left unread, with the reason."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from probekit.data.labels import BOOLEANS, Label
from probekit.data.numeric import is_missing

_THINKING = re.compile(r"\A.*</think(?:ing)?>|<think(?:ing)?>.*\Z", re.DOTALL | re.IGNORECASE)
_NUMBERED_LIST = re.compile(r"^\s*1[.)] .*^\s*2[.)] ", re.DOTALL | re.MULTILINE)
_LIST_NUMBER = re.compile(r"^\s*\d+[.)] ", re.MULTILINE)
_WRAPPING = " \n*_`\"'\u201c\u201d()[]{}<>$.!,;:"
_OPENING = r"[\s*_`\"'\u201c(\[{$#]*"
_CLOSING = r"[ *_`\"'\u201d$]*"
_LEADS = re.compile(_OPENING)
_ANNOUNCES = re.compile(
    rf"(?:\b(?P<final>final )?(?:answer|label|score|class|prediction|verdict|choice){_CLOSING}"
    rf"(?:is:?|would be|[:=>])|\\boxed){_OPENING}(?:(?:option|class) {_OPENING})?\Z",
    re.IGNORECASE,
)
_OPTION_WORD = re.compile(r"\b(?:option|choice|class|label) \Z", re.IGNORECASE)
_ENDS_PHRASE = re.compile(
    rf"{_CLOSING}(?:\Z|[\n.,;:!)\]}}<(/\u2013\u2014]|- |(?<= )(?:or|and|because|since|i|is|it|there)\b)",
    re.IGNORECASE,
)
_JOINS = re.compile(r"[\W_]*(?:(?:or|and)\b(?: maybe| perhaps)?[\W_]*)?", re.IGNORECASE)
_CLAUSE_END = re.compile(r"[\n.,;:!?\u2013\u2014]|\b(?:but|so|because)\b", re.IGNORECASE)
_NEGATES = re.compile(
    r"\b(?:not|no|non|never|neither|nor|nothing|cannot|hardly|unlikely|doubt|than|without|whether|if)\b|n't\b",
    re.IGNORECASE,
)
_DENIED = re.compile(rf"{_CLOSING}(?:\?|is(?:n't| not| wrong| incorrect)\b)", re.IGNORECASE)
_REFUSES = re.compile(
    r"\b(?:can ?not|can't|won't|will not|(?:unable|not able|impossible|refuse|decline) to) (?:\w+ly )?"
    r"(?:answer|help|assist|say|tell|determine|decide|know|provide|comply|access|introspect)\b"
    r"|\b(?:do not|don't) (?:know|have access)\b|\bno (?:idea|way to|way of|comment)\b|\b(?:not |un)sure\b",
    re.IGNORECASE,
)
# In running text, these are far more often grammar than an answer.
_EVERYDAY = {"no", "none", "other", "both", "one", "right", "true", "false", "yes"}
_IN_SENTENCES = ("yes", "no", "true", "false")
# Enough to hold a clause, and it keeps the work linear in a long answer.
_CONTEXT = 200


@dataclass(frozen=True)
class Reading:
    """`how` names the rule that found the class or, where `label` is None, the reason for finding none."""

    label: Label
    how: str


@dataclass(frozen=True)
class _Mention:
    label: Label
    start: int
    stop: int
    leads: bool
    announced: bool
    final: bool
    ends_phrase: bool
    negated: bool


class AnswerReader:
    """`classes` are normalised labels. `aliases` maps further spellings to a class, or to None for no answer."""

    def __init__(self, classes: Sequence[Label], aliases: Mapping[str, Label] | None = None) -> None:
        names: dict[str, Label] = {str(label): label for label in classes}
        names |= {f"{label}.0": label for label in classes if isinstance(label, int)}
        spaced = {name.replace("_", " "): label for name, label in names.items() if name.strip("_")}
        names |= {name: label for name, label in spaced.items() if name not in names}
        given = {_tidy(word).lower(): label for word, label in (aliases or {}).items()}
        booleans = {word: int(digit) for word, digit in BOOLEANS.items()} if set(classes) == {0, 1} else {}
        self._whole: dict[str, Label] = {**booleans, **names, **given}
        words = [*names, *given, *(word for word in _IN_SENTENCES if word in booleans)]
        # The longest first, so that "not wrong" is found before "wrong".
        words = sorted((word for word in words if self._whole[word] is not None), key=len, reverse=True)
        self._words = words
        self._pattern = re.compile(
            rf"(?<![^\W_])(?<!\w[.'])(?<!\d[,/])(?<![-+\u2212](?=\d))(?<!\.(?=\d))"
            rf"(?:{'|'.join(f'({re.escape(word)})' for word in words) or '(?!)'})(?![^\W_]|[.'-]\w|[,/]\d|%)",
            re.IGNORECASE,
        )

    def read(self, answer: str) -> Reading:
        text = _tidy(_THINKING.sub("", answer))
        # A point before a digit is a decimal mark.
        bare = text.rstrip(_WRAPPING) if re.search(r"\.\d", text) else text.strip(_WRAPPING)
        for whole in (text.lower(), bare.lower()):
            if whole in self._whole:
                label = self._whole[whole]
                return Reading(label, "marked as no answer" if label is None else "whole answer")
        if is_missing(text):
            return Reading(None, "empty")
        if _NUMBERED_LIST.search(text):
            text = _LIST_NUMBER.sub("- ", text)
        mentions = [found for match in self._pattern.finditer(text) if (found := self._mention(text, match))]
        return _decide(text, mentions)

    def _mention(self, text: str, match: re.Match[str]) -> _Mention | None:
        (start, stop), written = match.span(), match[0]
        word, before = self._words[(match.lastindex or 1) - 1], text[max(0, start - _CONTEXT) : start]
        ends_phrase, announcement = bool(_ENDS_PHRASE.match(text, stop)), _ANNOUNCES.search(before)
        is_letter = len(word) == 1 and word.isalpha()
        is_name = is_letter and written.isupper() and written not in "AI"
        is_everyday = is_letter or word in _EVERYDAY or not any(map(str.isalpha, word))
        if is_everyday and not (ends_phrase or is_name or _OPTION_WORD.search(before)):
            return None
        negated = bool(_NEGATES.search(_CLAUSE_END.split(before)[-1]) or _DENIED.match(text, stop))
        leads, final = bool(_LEADS.fullmatch(text, 0, start)), bool(announcement and announcement["final"])
        return _Mention(
            self._whole[word], start, stop, leads, bool(announcement), final, ends_phrase, negated
        )


def _decide(text: str, mentions: list[_Mention]) -> Reading:
    affirmed = [each for each in mentions if not each.negated]
    announced = [each for each in affirmed if each.final] or [each for each in affirmed if each.announced]
    if announced:
        # "Answer: A or B" announces both.
        joined = [
            other
            for each, other in pairwise(affirmed)
            if each in announced and _is_listed_with(text[each.stop : other.start])
        ]
        return _only(announced + joined, "announced")
    if _REFUSES.search(text):
        return Reading(None, "refusal")
    if not affirmed:
        return Reading(None, "negated" if mentions else "no class named")
    if affirmed[0].leads and affirmed[0].ends_phrase:
        return _only([each for each in affirmed if each.ends_phrase], "first word")
    if {each.label for each in mentions if each.negated} & {each.label for each in affirmed}:
        return Reading(None, "negated")
    return _only(affirmed, "only class named")


def _is_listed_with(gap: str) -> bool:
    return bool(_JOINS.fullmatch(gap)) and not re.search(r"[.\n]", gap)


def _only(mentions: list[_Mention], how: str) -> Reading:
    labels = {each.label for each in mentions}
    return Reading(labels.pop(), how) if len(labels) == 1 else Reading(None, "several classes named")


def _tidy(text: str) -> str:
    text = unicodedata.normalize("NFKC", text).replace("\u2019", "'").replace("\u2212", "-")
    return "\n".join(" ".join(line.split()) for line in text.strip().splitlines())
