"""Faster or more exact arithmetic, swapped into a model for the length of one forward pass."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

Forwards = Mapping[nn.Module, Callable[..., Tensor]]

_HEAD_BLOCK_ELEMENTS = 1 << 25


@contextmanager
def swapped_in(forwards: Forwards) -> Iterator[None]:
    previous = {module: vars(module).get("forward") for module in forwards}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module, original in previous.items():
            vars(module).pop("forward", None)
            if original is not None:
                vars(module)["forward"] = original


def float32_head(network: Any) -> Forwards:
    """Compute the logits in float32. In bfloat16 they move in steps of 0.125, which ties most scores."""
    head = network.get_output_embeddings()
    if network.dtype == torch.float32:
        return {}
    original = head.forward

    def forward(*args: Any, **kwargs: Any) -> Tensor:
        with _Float32Linear():
            return original(*args, **kwargs)

    return {head: forward}


def is_float32_on_cpu(network: Any) -> bool:
    on_cpu = all(weight.device.type in ("cpu", "meta") for weight in network.parameters())
    return on_cpu and network.dtype == torch.float32


def routed_experts(network: Any) -> Forwards:
    """transformers runs every Llama-4 expert on every token, with zeros for those that were routed elsewhere."""
    return {
        module: partial(_on_routed_rows, module)
        for module in network.modules()
        if type(module).__name__ == "Llama4TextExperts"
        and "forward" not in vars(module)
        and type(module.gate_up_proj) is nn.Parameter
    }


def fast_cpu_kernels(network: Any, *, gradients: bool = False) -> Forwards:
    """Replacements for float32 modules on the CPU. One that others have already patched is left alone."""
    if not is_float32_on_cpu(network):
        return {}
    forwards: dict[nn.Module, Callable[..., Tensor]] = {}
    for module in network.modules():
        if "forward" in vars(module):
            continue
        if type(module) is NewGELUActivation:
            forwards[module] = partial(functional.gelu, approximate="tanh")
        elif gradients and type(getattr(module, "base_layer", None)) in (nn.Linear, Conv1D):
            forwards[module] = partial(_with_lora, module)
        elif type(module) in (nn.Linear, Conv1D) and _is_plain(module.weight) and has_onednn_linear():
            weight = module.weight if type(module) is nn.Linear else module.weight.t()
            if not gradients:
                forwards[module] = partial(onednn_linear, weight=weight, bias=module.bias)
            elif not any(parameter.requires_grad for parameter in module.parameters()):
                forwards[module] = partial(_FrozenLinear.apply, weight, module.bias)
    return forwards


@cache
def has_onednn_linear() -> bool:
    """Whether oneDNN suits this processor, and torch's private operator for it is there and right."""
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return False
    values = torch.linspace(-1, 1, 48, dtype=torch.float32)
    states, weight, bias = values[:16].view(1, 2, 8), values[16:40].view(3, 8), values[40:43]
    try:
        found = onednn_linear(states, weight=weight, bias=bias)
        return torch.allclose(found, functional.linear(states, weight, bias), atol=1e-5)
    except (AttributeError, RuntimeError, TypeError):
        return False


def onednn_linear(states: Tensor, *, weight: Tensor, bias: Tensor | None) -> Tensor:
    # oneDNN refuses an expert that was given no token, and is slower for one token.
    if states.numel() <= states.shape[-1]:
        return functional.linear(states, weight, bias)
    return torch.ops.mkldnn._linear_pointwise(states, weight, bias, "none", [], "")


class _FrozenLinear(torch.autograd.Function):
    """oneDNN's linear operator with a backward pass, which it lacks. Only the states get a gradient."""

    @staticmethod
    def forward(context: Any, weight: Tensor, bias: Tensor | None, states: Tensor) -> Tensor:
        context.weight = weight
        return onednn_linear(states, weight=weight, bias=bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, None, Tensor]:
        return None, None, onednn_linear(gradient.contiguous(), weight=context.weight.t(), bias=None)


def _with_lora(layer: Any, states: Tensor) -> Tensor:
    """The plain LoRA that we train. peft scales and adds its update in two more passes over the output."""
    (name,) = layer.active_adapters
    low_rank = functional.linear(states.flatten(0, -2), layer.lora_A[name].weight) * layer.scaling[name]
    output = layer.base_layer(states)
    return output.flatten(0, -2).addmm(low_rank, layer.lora_B[name].weight.t()).view_as(output)


def _on_routed_rows(experts: Any, states: Tensor) -> Tensor:
    by_expert = states.view(len(experts.gate_up_proj), -1, states.shape[-1])
    outputs, is_routed = torch.zeros_like(by_expert), by_expert.abs().amax(dim=-1) != 0
    for expert in is_routed.any(dim=1).nonzero()[:, 0].tolist():
        rows = is_routed[expert].nonzero()[:, 0]
        gate, up = (by_expert[expert, rows] @ experts.gate_up_proj[expert]).chunk(2, dim=-1)
        outputs[expert, rows] = (up * experts.act_fn(gate)) @ experts.down_proj[expert]
    return outputs.view_as(states)


def _is_plain(weight: Tensor) -> bool:
    return type(weight) is nn.Parameter and weight.dtype == torch.float32 and weight.device.type == "cpu"


class _Float32Linear(TorchFunctionMode):
    """Runs `functional.linear` in float32.

    It acts inside the head's forward, where offloaded weights and adapters are in place.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.linear or kwargs or type(args[1]) not in (nn.Parameter, Tensor):
            return func(*args, **(kwargs or {}))
        states, weight, *bias = args
        # A block at a time, so that no float32 copy of the whole head exists.
        blocks = weight.split(max(1, _HEAD_BLOCK_ELEMENTS // weight.shape[1]))
        logits = torch.cat([functional.linear(states.float(), block.float()) for block in blocks], dim=-1)
        return logits + bias[0].float() if bias and bias[0] is not None else logits
