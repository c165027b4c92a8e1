"""Small chat templates, each with the logic of a published model's, and tokenizers that carry them."""

from tests.tiny import tiny_tokenizer

_TURN = "<|im_start|>{{ m.role }}\n%s<|im_end|>\n"
_ASSISTANT = "<|im_start|>assistant\n"
_CALLS = (
    "{% for call in m.tool_calls or [] %}[{{ call.function.name }} {{ call.function.arguments }}]{% endfor %}"
)
# Reasoning is taken out of every turn, and put back into the last one.
_REASONING_LAST = (
    "{% set parts = m.content.split('</think>') if m.role == 'assistant' else [m.content] %}"
    "{% set thought = m.reasoning_content or parts[:-1] | join | replace('<think>', '') %}"
    "{% if loop.last and m.role == 'assistant' %}{{ '<think>\n' + thought.strip() + '\n</think>\n\n' }}{% endif %}"
)


def _chat(turn, opening, start=""):
    return (
        start
        + "{% for m in messages %}"
        + turn
        + "{% endfor %}{% if add_generation_prompt %}"
        + opening
        + "{% endif %}"
    )


def _unless_off(thinking, plain):
    return "{% if enable_thinking is false %}" + plain + "{% else %}" + thinking + "{% endif %}"


_EMPTY_BLOCK = "<think>\n\n</think>\n\n"
REASONING = {
    # The model opens the block itself.
    "qwen3": _chat(
        _TURN
        % (_REASONING_LAST + "{{ parts[-1].lstrip('\n') if m.role == 'assistant' else m.content }}" + _CALLS),
        _ASSISTANT + _unless_off("", _EMPTY_BLOCK),
    ),
    # The template opens it, and trims every content.
    "qwen3.5": _chat(
        _TURN % (_REASONING_LAST + "{{ parts[-1] | trim }}" + _CALLS),
        _ASSISTANT + _unless_off("<think>\n", _EMPTY_BLOCK),
    ),
    # It opens the block whatever it is told, shows no finished turn's, and wants null beside a tool call.
    "r1": _chat(
        "{% if m.content is not string %}<|im_start|>call\n"
        + _CALLS
        + "{% else %}"
        + _TURN % "{{ m.content.split('</think>')[-1] if m.role == 'assistant' else m.content }}"
        + "{% endif %}",
        _ASSISTANT + "<think>\n",
    ),
    # The tag is no token of its own.
    "olmo3": _chat(_TURN % "{{ m.content }}", _ASSISTANT + "<think>"),
    # The model chooses a channel. Reasoning has a field of its own, and null is an error.
    "gpt-oss": _chat(
        "{% if loop.last and m.thinking %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "<|start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
        "{{ '<|message|>' + m.content }}" + _CALLS + "<|end|>",
        "<|start|>assistant",
    ),
    # It thinks unless told not to, also by a flag in the system text.
    "smollm3": _chat(
        "{% if m.role != 'system' %}"
        + _TURN % "{{ '<think>\n\n</think>\n' if m.role == 'assistant' and not thinks }}{{ m.content }}"
        + "{% endif %}",
        _ASSISTANT + "{{ '<think>\n\n</think>\n' if not thinks }}",
        "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
        "{% set thinks = enable_thinking is not false and '/no_think' not in system %}"
        "<|im_start|>system\nThinks: {{ thinks }}. {{ system.replace('/no_think', '').rstrip() }}<|im_end|>\n",
    ),
}
# The system text goes into the last turn if that is the user's, and otherwise nowhere.
NEMO = _chat(
    "{% if m.role == 'user' %}[INST]{{ messages[0].content + '\n\n' if loop.last and messages[0].role == 'system' }}"
    "{{ m.content }}[/INST]{% elif m.role == 'assistant' %}{{ m.content }}<|im_end|>{% endif %}",
    "",
)


def tokenizer_with(template):
    tokenizer = tiny_tokenizer(template)
    if "<|channel|>" in template:
        tokenizer.add_tokens(["<|start|>", "<|channel|>", "<|message|>", "<|end|>"], special_tokens=True)
    elif template != REASONING["olmo3"]:
        tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer
