"""Other forms of a conversation, for chat templates that cannot take it as plain turns."""

import copy
import json
from typing import Any

Turns = list[dict[str, Any]]


def with_given_contents(turns: Turns) -> Turns:
    """With the null contents, and the lists of parts, that the user gave."""

    def content(turn: dict[str, Any]) -> Any:
        if parts := turn.get("given_content"):
            return [*parts, {"type": "text", "text": turn["content"]}]
        return turn["content"] or turn.get("given_content", "")

    return [turn | {"content": content(turn)} for turn in turns]


def with_parsed_arguments(turns: Turns) -> Turns:
    """A server's log has a tool call's arguments as JSON text, where many templates need a mapping."""
    turns = copy.deepcopy(turns)
    for call in [
        call.get("function", call)
        for turn in turns
        for call in turn.get("tool_calls", ())
        if isinstance(call, dict)
    ]:
        if isinstance(call.get("arguments"), str):
            call["arguments"] = json.loads(call["arguments"])
    return turns


def without_system_turns(turns: Turns) -> Turns:
    merged: Turns = []
    for turn in turns:
        role = "user" if turn["role"] == "system" else turn["role"]
        if merged and merged[-1]["role"] == role == "user":
            merged[-1]["content"] += "\n\n" + turn["content"]
        else:
            merged.append(turn | {"role": role})
    return merged


def system_in_last_request(turns: Turns) -> Turns:
    last = max((index for index, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    moved = sorted(turns[:last], key=lambda turn: turn["role"] == "system")
    return without_system_turns([*moved, *turns[last:]])
