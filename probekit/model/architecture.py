"""Everything that depends on a model's family. No other module asks which family it has."""

from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

from probekit.errors import ProbekitError

# The families on which the tests prove the packed path. True where the model takes a mask per layer type.
_PACKED = {
    "gemma2": True,
    "gemma3_text": True,
    "gpt2": False,
    "gpt_neox": False,
    "llama": False,
    "mistral": False,
    "olmo2": False,
    "qwen2": True,
    "qwen3": True,
    "qwen3_moe": False,
}
_PACKED_WRAPPERS = {"gemma3", "mistral3"}
_ONE_SLIDING_MASK = {"mistral", "qwen3_moe"}
# The families on which they prove only the plain path.
_PLAIN = {"bloom", "cohere", "granite", "llama4_text", "phi3", "qwen3_5_text"}

# The families on which the tests prove `inspect`: the attention, its output projection, and the final norm.
_LLAMA_LIKE = ("gemma2", "gemma3_text", "llama", "mistral", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe")
_PART_NAMES = dict.fromkeys(_LLAMA_LIKE, ("self_attn", "o_proj", "norm")) | {
    "gpt2": ("attn", "c_proj", "ln_f"),
    "gpt_neox": ("attention", "dense", "final_layer_norm"),
}


@dataclass(frozen=True)
class Anatomy:
    """A module per block. A projection's input is the heads' outputs, side by side."""

    attention: list[nn.Module]
    projections: list[nn.Module]
    mlps: list[nn.Module]
    final_norm: nn.Module
    logit_cap: float | None


def text_config(config: Any) -> Any:
    return config.get_text_config(decoder=True)


def auto_class(config: Any) -> Any:
    """transformers does not list Mistral 3 among its causal language models."""
    return AutoModelForImageTextToText if config.model_type == "mistral3" else AutoModelForCausalLM


def quantisation(config: Any) -> dict[str, Any]:
    """The checkpoint's quantisation settings, which are empty if it has none."""
    found: Any = getattr(config, "quantization_config", None) or {}
    return found.to_dict() if hasattr(found, "to_dict") else found


def is_tested(network: Any) -> bool:
    runs_own_code = type(network).__module__.startswith("transformers_modules")
    return text_config(network.config).model_type in {*_PACKED, *_PLAIN} and not runs_own_code


def check_supported(config: Any, name: str) -> None:
    """Refuse models for which "the state at layer k" or "the next token" is not defined."""
    text = text_config(config)
    masked = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    if getattr(config, "is_encoder_decoder", False):
        kind = "an encoder-decoder"
    elif (
        (masked and not getattr(config, "is_decoder", False))
        or getattr(text, "use_bidirectional_attention", False) in (True, "all")
        or not getattr(text, "is_causal", True)
        or config.model_type == "xlnet"
    ):
        kind = "an encoder"
    elif getattr(text, "altup_num_inputs", 1) > 1 or (getattr(text, "hc_mult", 1) or 1) > 1:
        kind = "a model with several residual streams"
    elif not hasattr(text, "num_hidden_layers") or not hasattr(text, "hidden_size"):
        kind = "not a stack of language-model blocks"
    else:
        return
    raise ProbekitError(
        f"{name} ({config.model_type}) is {kind}. probekit needs a causal language model with one "
        "residual stream, such as HuggingFaceTB/SmolLM2-135M-Instruct."
    )


def context_length(config: Any) -> int | None:
    text = text_config(config)
    limit = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None)
    stretches = [rope.get("factor", 1) for rope in _ropes(config) if rope.get("rope_type") == "dynamic"]
    return int(limit * min(stretches, default=1)) if limit and limit > 0 else None


def rope_threshold(config: Any) -> int | None:
    """The length above which rotary frequencies depend on the longest sequence in the batch."""
    limit = getattr(text_config(config), "max_position_embeddings", 0)
    thresholds = [
        rope.get("original_max_position_embeddings", limit) if rope["rope_type"] == "longrope" else limit
        for rope in _ropes(config)
        if rope.get("rope_type") in ("longrope", "dynamic")
    ]
    return min(thresholds, default=None)


def why_not_packed(network: Any) -> str | None:
    """None where the packed path is proven for this model as it is configured."""
    config, text = network.config, text_config(network.config)
    if text.model_type not in _PACKED or config.model_type not in {text.model_type, *_PACKED_WRAPPERS}:
        return f"the packed path is not tested on {config.model_type}"
    if type(network).__module__.startswith("transformers_modules"):
        return "the model runs its own code"
    if rope_threshold(config) is not None:
        return "its rotary frequencies depend on the sequence's length"
    if text._attn_implementation not in ("sdpa", "eager"):
        return f"{text._attn_implementation} takes no custom mask"
    return None


def attention_windows(config: Any) -> dict[str, int | None] | int | None:
    """The sliding window of the model's one mask (None for no window), or of each layer type's mask."""
    text = text_config(config)
    if _PACKED[text.model_type]:
        return {
            kind: text.sliding_window if kind == "sliding_attention" else None for kind in text.layer_types
        }
    return text.sliding_window if text.model_type in _ONE_SLIDING_MASK else None


def find_blocks(network: Any) -> nn.ModuleList:
    """The language model's blocks. The search starts at the decoder, to pass a vision tower by."""
    depth = text_config(network.config).num_hidden_layers
    for root in (network.get_decoder(), network):
        stacks = [
            (name.count("."), module)
            for name, module in root.named_modules()
            if isinstance(module, nn.ModuleList)
            and len(module) == depth
            and not any(word in name for word in ("vision", "visual", "audio"))
        ]
        outermost = [module for level, module in stacks if level == min(level for level, _ in stacks)]
        if len(outermost) == 1:
            return outermost[0]
    raise ProbekitError(
        f"Cannot find one list of {depth} blocks in {type(network).__name__}, so its layers cannot be read."
    )


def count_heads(config: Any, name: str) -> int:
    """The attention heads in each block. Refuses a family that cannot be inspected."""
    text = text_config(config)
    if text.model_type not in _PART_NAMES or config.model_type not in {text.model_type, *_PACKED_WRAPPERS}:
        raise ProbekitError(
            f"The heads and MLPs of {name} ({config.model_type}) cannot be inspected. Use a model of one "
            f"of these families: {', '.join(sorted(_PART_NAMES))}."
        )
    return text.num_attention_heads


def find_anatomy(network: Any, name: str) -> Anatomy:
    count_heads(network.config, name)
    if type(network).__module__.startswith("transformers_modules"):
        raise ProbekitError(f"{name} runs its own code, so it cannot be inspected. Unset trust_remote_code.")
    attention, projection, norm = _PART_NAMES[text_config(network.config).model_type]
    blocks = find_blocks(network)
    decoder = next(
        module for module in network.modules() if any(blocks is child for child in module.children())
    )
    return Anatomy(
        [block.get_submodule(attention) for block in blocks],
        [block.get_submodule(f"{attention}.{projection}") for block in blocks],
        [block.get_submodule("mlp") for block in blocks],
        decoder.get_submodule(norm),
        getattr(network.config, "final_logit_softcapping", None),
    )


def _ropes(config: Any) -> list[dict[str, Any]]:
    rope = getattr(text_config(config), "rope_parameters", None) or {}
    return [value for value in rope.values() if isinstance(value, dict)] or [rope]
