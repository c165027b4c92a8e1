"""Wordings whose fields are a file's columns, such as "Is {city} large?"."""

from collections.abc import Mapping
from string import Formatter

# Not a column: it stands for the list of options, in their present order.
OPTIONS = "options"


def fields_of(template: str) -> list[str]:
    try:
        parts = [part[1:] for part in Formatter().parse(template) if part[1] is not None]
    except ValueError as error:
        raise ValueError(f"{error}; write {{{{ and }}}} for a brace of its own") from error
    if any(not name or spec or style for name, spec, style in parts):
        raise ValueError("a field is a column's name in braces; write {{ and }} for a brace of its own")
    return [str(name) for name, _, _ in parts]


def fill(template: str, values: Mapping[str, str]) -> str:
    """Unlike `str.format`, this takes a name with dots, or a number, as a name."""
    return "".join(text + (values[name] if name else "") for text, name, _, _ in Formatter().parse(template))
