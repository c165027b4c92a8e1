"""A causal language model, with what the engine and the cache need to know about it."""

import json
import operator
from collections.abc import Iterable
from typing import Any

from probekit.errors import ProbekitError
from probekit.model import architecture
from probekit.model.prompts import Prompter
from probekit.model.weights import has_user_hooks, live_digest
from probekit.seeds import digest

# Part of every cache key: raise it when a change to the engine changes the states.
ENGINE_VERSION = 1

CPU_TOKEN_BUDGET = 384
GPU_TOKEN_BUDGET = 4096


class ModelInfo:
    """A model's sizes and tokenizer, which are known before its weights are loaded."""

    def __init__(self, name: str, config: Any, tokenizer: Any) -> None:
        architecture.check_supported(config, name)
        text = architecture.text_config(config)
        self.name = name
        self.config = config
        self.tokenizer = tokenizer
        self.n_layers: int = text.num_hidden_layers
        self.width: int = text.hidden_size
        self.vocabulary: int = text.vocab_size
        self.context = architecture.context_length(config)
        self.prompter = Prompter(tokenizer)

    def check_layers(self, layers: Iterable[int] | None) -> tuple[int, ...]:
        """The layers in order, without repeats; all of them for None."""
        if layers is None:
            return tuple(range(self.n_layers + 1))
        try:
            chosen = sorted({operator.index(layer) for layer in layers})
        except TypeError as error:
            raise ProbekitError(f"layers must be a list of whole numbers, not {layers!r}.") from error
        wrong = [layer for layer in chosen if not 0 <= layer <= self.n_layers]
        if wrong or not chosen:
            cause = f"Layer {wrong[0]} is out of range" if wrong else "The list of layers is empty"
            raise ProbekitError(
                f"{cause}. Choose from 0 (the embeddings) to {self.n_layers} (the last block of {self.name})."
            )
        return tuple(chosen)

    def check_length(self, n_tokens: int, what: str, remedy: str = "Shorten it") -> None:
        if self.context is not None and n_tokens > self.context:
            raise ProbekitError(
                f"{what} has {n_tokens} tokens, but the context of {self.name} holds {self.context}. "
                f"{remedy}, or use a model with a longer context."
            )


class Model(ModelInfo):
    """Made by `load_model` or `wrap_model`. `network` is the transformers model."""

    def __init__(
        self,
        name: str,
        network: Any,
        tokenizer: Any,
        *,
        origin: dict[str, Any] | None = None,
        watch_weights: bool = True,
    ) -> None:
        super().__init__(name, network.config, tokenizer)
        if network.get_output_embeddings() is None:
            raise ProbekitError(
                f"{type(network).__name__} has no language-model head. Load it with AutoModelForCausalLM."
            )
        self.network = network
        self.blocks = architecture.find_blocks(network)
        on_cpu = all(weight.device.type in ("cpu", "meta") for weight in network.parameters())
        # The most tokens in one forward pass. The engine halves it when memory runs out.
        self.token_budget = CPU_TOKEN_BUDGET if on_cpu else GPU_TOKEN_BUDGET
        self._origin, self._watch_weights = origin, watch_weights or not origin
        self._digest_at_load = live_digest(network, every_byte=watch_weights) if origin else None

    @property
    def dtype(self) -> str:
        return str(self.network.dtype).removeprefix("torch.")

    @property
    def is_hooked(self) -> bool:
        return has_user_hooks(self.network)

    def identity(self) -> dict[str, Any]:
        """Everything about the model that decides its states. It reads the weights, which may have changed."""
        current = live_digest(self.network, every_byte=self._watch_weights)
        if current == self._digest_at_load:
            weights = self._origin
        else:
            weights = {"weights": current if self._watch_weights else live_digest(self.network)}
        quantisation = architecture.quantisation(self.network.config) or None
        return {
            "model": weights,
            "quantisation": json.loads(json.dumps(quantisation, default=str)),
            "dtype": self.dtype,
            "engine": ENGINE_VERSION,
        }

    def tokenizer_identity(self) -> str:
        rules = json.loads(self.tokenizer.backend_tokenizer.to_str())
        # These two record the options of the latest call.
        return digest([rules | {"padding": None, "truncation": None}, self.tokenizer.chat_template])

    def __repr__(self) -> str:
        return f"Model({self.name!r}, layers={self.n_layers}, width={self.width}, dtype={self.dtype})"
