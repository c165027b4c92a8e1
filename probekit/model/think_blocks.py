"""How reasoning models set their thinking apart from their answer."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class ThinkBlock:
    """`gap` stands between the block and the answer. A chat template that matches `sign` has such blocks."""

    opening: str
    closing: str
    gap: str
    sign: str


_BLOCKS = (
    ThinkBlock("<think>", "</think>", "\n\n", r"</?think>"),
    ThinkBlock("[THINK]", "[/THINK]", "", r"\[THINK]"),
    ThinkBlock("<|channel>thought", "<channel|>", "", r"<\|channel>thought"),
    ThinkBlock(
        "<|channel|>analysis<|message|>",
        "<|end|>",
        "<|start|>assistant<|channel|>final<|message|>",
        r"<\|channel\|>analysis",
    ),
)


def think_block_of(template: str) -> ThinkBlock | None:
    return next((block for block in _BLOCKS if re.search(block.sign, template)), None)
