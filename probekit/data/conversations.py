"""Conversations, as the JSON text that a table's cell holds."""

import ast
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from probekit.errors import ProbekitError

_START = re.compile(r"""\s*\[\s*\{\s*["']""")
_SPEAKER = re.compile(r"""["'](role|from)["']\s*:""")
_ROLES = {"human": "user", "gpt": "assistant"}
_MAIN_FIELDS = ("role", "from", "content", "value")
_BESIDE_CONTENT = ("reasoning_content", "thinking", "tool_calls", "function_call", "function_calls")
_THINK_TAG = re.compile(r"</?think>|\[/?THINK]|<channel\|>")


def parse_messages(cell: str) -> tuple[dict[str, Any], ...] | None:
    """Each message's role, its content as text and its other fields, or None if the cell is ordinary text."""
    if not (_START.match(cell) and _SPEAKER.search(cell)):
        return None
    return tuple(_message(message, number) for number, message in enumerate(_parsed(cell), 1))


def with_row_fields(messages: Sequence[dict[str, Any]], row: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
    """With the `system` text and the `tools` that some files keep beside the messages."""
    first, *later = messages
    system, tools = row.get("system"), row.get("tools")
    if (
        isinstance(system, str)
        and system.strip()
        and first != (turn := {"role": "system", "content": system})
    ):
        if first["role"] == "system":
            raise ProbekitError(
                "The row's `system` differs from its conversation's system turn. Keep one of them."
            )
        first, later = turn, list(messages)
    if isinstance(tools, str) and _START.match(tools):
        tools = _parsed(tools)
    return (first | {"row_tools": tools} if tools and isinstance(tools, list) else first, *later)


def text_of(messages: Sequence[Mapping[str, Any]]) -> str:
    """All that a model may read of the messages, reasoning and tool calls included, for those who see only text."""
    parts = []
    for message in messages:
        # A thinking part is kept under two names.
        beside = dict.fromkeys(
            str(message[key]) for key in (*_BESIDE_CONTENT, "row_tools") if message.get(key)
        )
        parts += [*beside, message["content"]]
    return "\n".join(parts)


def _parsed(cell: str) -> Any:
    try:
        return json.loads(cell, strict=False)
    except (ValueError, RecursionError):
        try:
            return ast.literal_eval(cell.strip())  # how pandas writes a list into a CSV file
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise ProbekitError("The conversation is not valid JSON. Is the cell cut short?") from None


def _message(given: Any, number: int) -> dict[str, Any]:
    given = given if isinstance(given, dict) else {}
    role, content = given.get("role", given.get("from")), given.get("content", given.get("value"))
    # A table gives every message every field, with null where it has none.
    fields = {key: value for key, value in given.items() if value is not None and key not in _MAIN_FIELDS}
    if content is None and fields.keys() & _BESIDE_CONTENT:
        content, fields = "", fields | {"given_content": None}
    if isinstance(content, list) and all(
        _holds(part, "text") or _holds(part, "thinking") for part in content
    ):
        if thinking := [part for part in content if _holds(part, "thinking")]:
            # Templates know reasoning in one of these three forms.
            thought = "".join(part["thinking"] for part in thinking)
            fields = {"reasoning_content": thought, "thinking": thought, "given_content": thinking} | fields
        content = "".join(part["text"] for part in content if _holds(part, "text"))
    if not (isinstance(role, str) and isinstance(content, str)):
        raise ProbekitError(f'Message {number} needs a "role" and a "content" that are both text.')
    role = _ROLES.get(role.strip().lower(), role.strip().lower())
    if role == "assistant" and _THINK_TAG.search(content):
        fields["has_think_tags"] = True
    return {"role": role, "content": content, **fields}


def _holds(part: Any, key: str) -> bool:
    return isinstance(part, dict) and isinstance(part.get(key), str)
