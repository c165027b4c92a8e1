"""Models whose answers follow a rule written in Python, so that the truth about them is known.

They run through the real engine: a tiny Llama computes the states, edits included, and the rule turns
token ids and states into logits.
"""

import torch
from transformers import LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutputWithPast

from probekit.model.loading import wrap_model
from tests.tiny import VOCABULARY, tiny_network, tiny_tokenizer


class Wired(LlamaForCausalLM):
    def forward(self, input_ids, attention_mask, **_):
        inner = self.model
        states = [inner.embed_tokens(input_ids)]
        rotary = inner.rotary_emb(states[0], torch.arange(input_ids.shape[1])[None])
        for block in inner.layers:
            states.append(block(states[-1], position_embeddings=rotary))
        logits = torch.zeros(*input_ids.shape, VOCABULARY)
        for row, length in enumerate(attention_mask.sum(dim=1).tolist()):
            own = [layer[row, :length] for layer in states]
            logits[row, :length] = self.rule(input_ids[row, :length].tolist(), own)
        return CausalLMOutputWithPast(logits=self.lm_head(logits))


class PackedWired(LlamaForCausalLM):
    """Takes the packed path. A token's id and states ride in the engine's cache, beside its keys and values."""

    def forward(self, input_ids, position_ids, attention_mask, cache, **_):
        def with_earlier(values, slot):
            return cache.update(values[None], values[None], -1 - slot)[0][0, 0]

        hidden = self.model.embed_tokens(input_ids)
        rotary = self.model.rotary_emb(hidden, position_ids)
        ids, states = with_earlier(input_ids[..., None], 0)[:, 0], []
        for layer, block in enumerate(self.model.layers):
            states.append(with_earlier(hidden, 1 + layer))
            hidden = block(hidden, attention_mask=attention_mask, position_embeddings=rotary, cache=cache)
        # The engine picks the rows whose logits it wants from what the head is given.
        rows = self.lm_head(torch.arange(input_ids.shape[1])[None, :, None]).flatten()
        seen = attention_mask[0, 0, rows] == 0
        logits = [self.rule(ids[own].tolist(), [layer[own] for layer in states]) for own in seen]
        return CausalLMOutputWithPast(logits=torch.stack(logits)[None])


def packed_wired_model(rule, *, tokenizer, **sizes):
    """`rule(ids, states)` gives the last position's logits, from the states of every layer but the last."""
    plain = tiny_network("llama", **sizes)
    network = PackedWired(plain.config).eval()
    network.load_state_dict(plain.state_dict())
    network.lm_head, network.rule = torch.nn.Identity(), rule
    return wrap_model(network, tokenizer)


def wired_model(rule, *, seed=0, tokenizer=None, **sizes):
    """`rule(ids, states)` gives (tokens, vocabulary) logits, or one row of them for every position.

    `states[k]` is (tokens, width) at layer k, with edits at layers from 1 up. Row t of the logits must
    depend only on tokens up to t, or the caller must read only the last position.
    """
    plain = tiny_network("llama", seed, **sizes)
    network = Wired(plain.config).eval()
    network.load_state_dict(plain.state_dict())
    network.lm_head = torch.nn.Linear(VOCABULARY, VOCABULARY, bias=False)
    network.lm_head.weight.data = torch.eye(VOCABULARY)
    # An unknown family takes the plain path, where a rule sees whole sequences. The name keeps rules apart.
    network.config.model_type = "wired"
    network.config.rule = getattr(rule, "__qualname__", repr(rule))
    network.rule = rule
    return wrap_model(network, tokenizer or tiny_tokenizer())
