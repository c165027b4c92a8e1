"""From a hub name, a folder or a model in memory to a `Model`."""

import gc
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging as transformers_logging

from probekit.errors import ProbekitError, import_extra, suggest
from probekit.model.architecture import check_supported
from probekit.model.model import Model, ModelInfo
from probekit.model.source import Source, find_source
from probekit.progress import stderr

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Some errors list every weight of the model.
_REASON_LENGTH = 800


def load_model(
    name: str | Path,
    *,
    revision: str | None = None,
    adapter: str | Path | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    device_map: str | dict[str, Any] | None = None,
    trust_remote_code: bool = False,
) -> Model:
    """Load a causal language model.

    Args:
        name: a hub name, or a folder of safetensors weights.
        revision: a branch, tag or commit on the hub.
        adapter: a peft adapter, as a hub name or a folder.
        dtype: unset, bfloat16 for a bfloat16 checkpoint on a GPU, and float32 otherwise.
        device: unset, CUDA, then MPS, then the CPU.
        device_map: spreads the model over devices, as transformers does.
        trust_remote_code: run code from the model's repository.

    Returns:
        A model, with `name`, `n_layers`, `width`, `network` and `tokenizer`.

    Example:
        model = probekit.load_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    """
    if device is not None and device_map is not None:
        raise ProbekitError("Give either device or device_map, not both.")
    target = pick_device(device)
    source = find_source(name, revision)
    origin = source.identity()
    if adapter is not None:
        peft = import_extra("peft", extra="finetune", purpose="Loading an adapter")
        adapter_source = find_source(adapter, marker="adapter_config.json")
        # Without this file, peft would unpickle adapter_model.bin.
        find_source(adapter, adapter_source.commit, marker="adapter_model.safetensors")
        origin["adapter"] = adapter_source.identity()
    config, tokenizer = _load_config_and_tokenizer(source, trust_remote_code)
    stays_on_cpu = isinstance(device_map, dict) and set(device_map.values()) <= {"cpu", "disk"}
    on_gpu = target.type != "cpu" and device_map != "cpu" and not stays_on_cpu
    with loading_errors(str(name)):
        network, report = AutoModelForCausalLM.from_pretrained(
            source.location,
            revision=source.commit,
            dtype=_pick_dtype(dtype, config, on_gpu=on_gpu),
            device_map=device_map if device_map is not None else {"": target},
            trust_remote_code=trust_remote_code,
            use_safetensors=True,
            output_loading_info=True,
        )
    if missing := sorted(report["missing_keys"]):
        raise ProbekitError(
            f"The checkpoint {name} lacks {len(missing)} weights, such as {missing[0]}, which would be left "
            "random. Use a checkpoint that was saved as a causal language model."
        )
    if adapter is not None:
        with loading_errors(f"the adapter {adapter}"):
            # peft's default only warns of weights that do not fit, and leaves the model partly untuned.
            network = peft.PeftModel.from_pretrained(
                network, adapter_source.location, revision=adapter_source.commit, strict_adapter_check="error"
            )
    return Model(str(name), _without_peft_wrapper(network), tokenizer, origin=origin)


def wrap_model(hf_model: Any, tokenizer: Any) -> Model:
    """Use a model that is already in memory. probekit leaves it as it found it.

    Args:
        hf_model: a transformers or peft causal language model.
        tokenizer: its fast tokenizer.

    Returns:
        What `load_model` returns.

    Example:
        model = probekit.wrap_model(AutoModelForCausalLM.from_pretrained("gpt2"), AutoTokenizer.from_pretrained("gpt2"))
    """
    if not hasattr(hf_model, "config") or not isinstance(hf_model, torch.nn.Module):
        raise ProbekitError(f"wrap_model needs a transformers model, not a {type(hf_model).__name__}.")
    network = _without_peft_wrapper(hf_model)
    return Model(network.name_or_path or type(network).__name__, network, tokenizer)


def load_info(name: str | Path, *, revision: str | None = None, trust_remote_code: bool = False) -> ModelInfo:
    return ModelInfo(str(name), *_load_config_and_tokenizer(find_source(name, revision), trust_remote_code))


def free_memory() -> None:
    """Give back the memory of models that nothing refers to any more."""
    gc.collect()
    torch.cuda.empty_cache()


def pick_device(device: str | torch.device | None) -> torch.device:
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if device is None:
        return torch.device(next(kind for kind, present in available.items() if present))
    try:
        chosen = torch.device(device)
        torch.empty(0, device=chosen)
    except (RuntimeError, AssertionError, ImportError) as error:
        usable = [kind for kind, present in available.items() if present]
        raise ProbekitError(f"There is no device {device!r} here. {suggest(str(device), usable)}") from error
    return chosen


@contextmanager
def loading_errors(name: str) -> Iterator[None]:
    """Report a failure to load as bad input, and keep progress bars out of log files."""
    hide_bars = transformers_logging.is_progress_bar_enabled() and not stderr.is_terminal
    if hide_bars:
        transformers_logging.disable_progress_bar()
    try:
        yield
    except ProbekitError:
        raise
    except (OSError, ValueError, ImportError, RuntimeError, SafetensorError) as error:
        raise ProbekitError(f"Cannot load {name}: {textwrap.shorten(str(error), _REASON_LENGTH)}") from error
    finally:
        if hide_bars:
            transformers_logging.enable_progress_bar()


def _load_config_and_tokenizer(source: Source, trust_remote_code: bool) -> tuple[Any, Any]:
    options = {"revision": source.commit, "trust_remote_code": trust_remote_code}
    with loading_errors(source.location):
        config = AutoConfig.from_pretrained(source.location, **options)
        check_supported(config, source.location)
        return config, AutoTokenizer.from_pretrained(source.location, **options)


def _pick_dtype(dtype: str | torch.dtype | None, config: Any, *, on_gpu: bool) -> torch.dtype:
    if dtype is None:
        # float16 overflows in several families, so it is never a default.
        return torch.bfloat16 if on_gpu and config.dtype == torch.bfloat16 else torch.float32
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise ProbekitError(f"Unknown dtype {name!r}. {suggest(name, _DTYPES)}")
    return _DTYPES[name]


def _without_peft_wrapper(network: Any) -> Any:
    """LoRA and its kin live inside the base model's modules, so the engine can call that directly."""
    if not hasattr(network, "get_base_model"):
        return network
    config = network.active_peft_config
    if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
        raise ProbekitError(
            "This adapter adds virtual tokens or switches on part-way through a prompt. "
            "probekit supports adapters that change the weights, such as LoRA."
        )
    return network.get_base_model()
