"""Wordings in study.toml: what one may hold, and how it is filled in."""

from string import Formatter
from typing import Annotated

from pydantic import AfterValidator, Field

from probekit.study.settings import DISTINCT

Text = Annotated[str, Field(pattern=r"\S")]
Word = Annotated[str, Field(pattern=r"^\S(.*\S)?$")]
Words = Annotated[list[Word], DISTINCT]


def wording(*fields: str, optional: tuple[str, ...] = ()) -> AfterValidator:
    """Checks that a wording holds each `{field}` once, and no others."""

    def check(text: str) -> str:
        try:
            parsed = [part[1:] for part in Formatter().parse(text) if part[1] is not None]
        except ValueError as error:
            raise ValueError(f"{error}; write {{{{ and }}}} for a brace of its own") from error
        names = [name for name, _, _ in parsed if name not in optional]
        if sorted(map(str, names)) != sorted(fields) or any(spec or style for _, spec, style in parsed):
            wanted = " and ".join(f"{{{name}}}" for name in fields)
            raise ValueError(
                f"it must hold {wanted} once, and no other field" if fields else "it takes no {field}"
            )
        return text

    return AfterValidator(check)


def fill(template: str, field: str, value: str, **others: object) -> tuple[str, tuple[int, int]]:
    """The template filled in, and the characters at which the field's value stands."""
    start = template.format(**{field: "\0"}, **others).index("\0")
    return template.format(**{field: value}, **others), (start, start + len(value))
