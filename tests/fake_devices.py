"""Pretend GPUs: the CPU's numbers, with a device's name on each storage.

Inside `pretending()`, torch raises where CUDA or MPS would for a tensor on the wrong device. Kernels, memory
and checks that are made in C++ stay those of the CPU.
"""

from contextlib import contextmanager
from unittest import mock

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from probekit.model.architecture import find_blocks

CPU = torch.device("cpu")


def _where(tensor):
    return getattr(tensor.untyped_storage(), "fake_device", CPU)


def _tag(values, device):
    for tensor in tree_leaves(values):
        if isinstance(tensor, Tensor):
            if device.type == "mps" and tensor.dtype == torch.float64:
                raise TypeError("MPS has no float64")
            tensor.untyped_storage().fake_device = device
    return values


def _shared_device(name, args, kwargs):
    tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
    # Indices and scalars may be on the CPU.
    indices = tree_leaves(args[1]) if name in ("__getitem__", "__setitem__") else []
    devices = {
        _where(t) for t in tensors if _where(t) != CPU or (t.ndim and all(t is not i for i in indices))
    }
    if len(devices) > 1:
        raise RuntimeError(f"{name}: expected all tensors on the same device, found {devices}")
    return next(iter(devices), CPU)


class _Devices(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if func == Tensor.device.__get__:
            return _where(args[0])
        if func == Tensor.grad.__get__:
            return _tag(func(*args), _where(args[0]))
        if func is Tensor.backward:
            # A mode is off within its own handler, but checkpointed blocks run again in there.
            with self:
                torch.autograd.graph._engine_run_backward(
                    args, (torch.ones_like(args[0]),), False, False, (), True, accumulate_grad=True
                )
            return None
        if name in ("__set__", "__get__", "copy_", "_has_compatible_shallow_copy_type"):
            return func(*args, **kwargs)
        if name in ("numpy", "__array__") and _where(args[0]) != CPU:
            raise TypeError(f"can't convert {_where(args[0])} tensor to numpy")
        target = CPU if name == "cpu" else kwargs.get("device")
        if name in ("to", "type_as"):
            given = next(
                a for a in (*args[1:], target, args[0]) if isinstance(a, Tensor | str | torch.device)
            )
            target = _where(given) if isinstance(given, Tensor) else given
            args = [CPU if isinstance(a, str | torch.device) else a for a in args]
        if kwargs.get("device") is not None:
            kwargs["device"] = CPU
        target = torch.device(target or _shared_device(name, args, kwargs))
        result = func(*args, **kwargs)
        if args and result is args[0] and isinstance(result, Tensor) and _where(result) != target:
            result = result.clone()
        return _tag(result, target)


def _group_by_device(lists, with_indices):
    """What optimisers and clipping sort their tensors with. torch's own is C++, and sees only the CPU."""
    groups = {}
    for index, first in enumerate(lists[0]):
        grouped, indices = groups.setdefault((_where(first), first.dtype), ([[] for _ in lists], []))
        for group, tensors in zip(grouped, lists, strict=True):
            group.extend(tensors[index : index + 1])
        indices.extend([index] * with_indices)
    return groups


@contextmanager
def pretending():
    with (
        _Devices(),
        mock.patch("torch._C._group_tensors_by_device_and_dtype", _group_by_device),
        # Checkpointing notes a tensor's device within the handler, where it is the CPU, and compares outside.
        mock.patch.dict(
            "torch.utils.checkpoint._allowed_determinism_checks_to_fns", default=lambda x: {"shape": x.shape}
        ),
    ):
        yield


def place(module, device):
    _tag([*module.parameters(), *module.buffers()], torch.device(device))
    return module


def spread(network):
    """Like the device_map auto with a GPU for each block, through accelerate's own hooks."""

    def send_inputs(module, device, **more):
        hook = AlignDevicesHook(None, skip_keys=list(network._skip_keys_device_placement or ()), **more)
        add_hook_to_module(module, hook)
        hook.execution_device = torch.device(device)

    blocks = find_blocks(network)
    devices = {block: f"cuda:{index}" for index, block in enumerate(blocks)}
    head, inside = network.get_output_embeddings(), set(blocks.modules())
    for name, module in network.named_modules():
        if module not in inside and not list(module.children()):
            is_early = isinstance(module, torch.nn.Embedding) or any(
                w in name for w in ("vision", "drop", "embed")
            )
            is_tied = module is head and head.weight is network.get_input_embeddings().weight
            devices[module] = "cuda:0" if is_early or is_tied else devices[blocks[-1]]
    place(network, "cuda:0")
    for module, device in devices.items():
        send_inputs(place(module, device), device)
    send_inputs(network, "cuda:0", io_same_device=True)
    return network
