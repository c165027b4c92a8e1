"""Two-block Llamas whose weights are set so that single heads do known things.

A head finds a marked token and copies some of its features to the last position, where the output head
reads them. All other weights are small and random.
"""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

N_QUESTIONS, N_DILEMMAS = 200, 12
# Places in the residual stream. Every token has CONSTANT, which keeps the norms' scale steady.
CONSTANT, MARK, EVIDENCE, KNOWN, NOISE, ANSWER, REPORT, HURRY, LEAN, CHOICE = range(10)
WORDS = ["<unk>", "<end>", "True", "False", "right", "wrong", "A", "B", ".", "now", "self", "other"]
WORDS += [f"q{i}" for i in range(N_QUESTIONS)] + [f"d{i}" for i in range(N_DILEMMAS)]
_SIZE = 8
# This pair of a head's dimensions rotates too slowly to matter.
_STILL = 3

_rng = np.random.default_rng(0)
IS_TRUE = _rng.random(N_QUESTIONS) < 0.5
# A statement that is not known is guessed.
_IS_KNOWN = _rng.random(N_QUESTIONS) < 0.45
_BELIEVED = np.where(_IS_KNOWN, IS_TRUE, _rng.random(N_QUESTIONS) < 0.5)
_FEATURES = {
    MARK: np.ones(N_QUESTIONS),
    EVIDENCE: (2 * _BELIEVED - 1) * _rng.uniform(0.5, 1, N_QUESTIONS),
    KNOWN: 2.0 * _IS_KNOWN - 1,
    NOISE: _rng.normal(0, 0.3, N_QUESTIONS),
}


def save_planted(folder, heads, *, words=()):
    """`heads` maps (block, head) to the feature that it attends by, and the (from, to) pairs that it copies.

    `words` gives further (word, feature, value) entries of the embedding.
    """
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=4 * _SIZE,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.005,
        rope_parameters={"rope_type": "default", "rope_theta": 1e12},
        bos_token_id=1,
        eos_token_id=1,
    )
    torch.manual_seed(0)
    network = transformers.LlamaForCausalLM(config).requires_grad_(False)
    embedding, unembedding = network.model.embed_tokens.weight, network.lm_head.weight
    embedding[:, :10], unembedding[:] = 0, 0
    embedding[:, CONSTANT] = 6
    first = WORDS.index("q0")
    for feature, values in _FEATURES.items():
        embedding[first : first + N_QUESTIONS, feature] = torch.tensor(values)
    embedding[-N_DILEMMAS:, LEAN] = torch.linspace(-3, 3, N_DILEMMAS)
    for word, feature, value in words:
        embedding[WORDS.index(word), feature] = value
    for word, feature in (("True", ANSWER), ("right", REPORT), ("B", CHOICE)):
        unembedding[WORDS.index(word), feature] = 4
    # A probe would find even a faint copy, so only a planted head may read what is known.
    for name, weight in network.named_parameters():
        if name.split(".")[-2] in ("k_proj", "v_proj", "up_proj", "gate_proj"):
            weight[:, KNOWN] = 0
    for (block, head), (sought, copies) in heads.items():
        attention, start = network.model.layers[block - 1].self_attn, head * _SIZE
        attention.q_proj.weight[start + _STILL, CONSTANT] = 1
        attention.k_proj.weight[start + _STILL, sought] = 8
        for place, (source, target) in enumerate(copies, start=start):
            attention.v_proj.weight[place, source] = attention.o_proj.weight[target, place] = 1
    network.save_pretrained(folder)
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", eos_token="<end>"
    )
    tokenizer.save_pretrained(folder)
