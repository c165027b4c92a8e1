"""Checks settings, and words a mistake as study.toml shows it."""

from collections.abc import Mapping
from typing import Any, get_args

from pydantic import BaseModel, ValidationError

from probekit.errors import ProbekitError, suggest
from probekit.study.settings import Settings


def validate(schema: type[Settings], content: Mapping[str, Any], *, source: str) -> Settings:
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        problems = [_describe(schema, problem) for problem in error.errors()]
        raise ProbekitError(f"In {source}: " + " ".join(list(dict.fromkeys(problems))[:5])) from None


def _describe(schema: type[BaseModel], problem: Mapping[str, Any]) -> str:
    table, keys = schema, []
    # pydantic's location also names list positions and the branches of a union, which the file does not.
    for part in problem["loc"]:
        if part in table.model_fields:
            keys.append(part)
            table = _table_type(table.model_fields[part].annotation) or table
    if problem["type"] == "extra_forbidden":
        key, where = problem["loc"][-1], f" in [{'.'.join(keys)}]" if keys else ""
        return f"There is no setting {key!r}{where}. {suggest(str(key), table.model_fields)}"
    message = problem["msg"].removeprefix("Value error, ")
    if problem["type"] == "missing":
        return f"The setting {'.'.join(keys)} is missing: add it."
    if isinstance(problem["input"], dict) and problem["type"] == "value_error":
        return f"{message[0].upper()}{message[1:]}."
    return f"{'.'.join(keys)} cannot be {problem['input']!r}: {message[0].lower()}{message[1:]}."


def _table_type(annotation: Any) -> type[BaseModel] | None:
    """The table that an annotation holds, through lists and unions."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_table_type, get_args(annotation))), None)
