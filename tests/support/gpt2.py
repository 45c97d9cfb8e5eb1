"""The queries, keys and values of pretrained GPT-2 on real text.

`python -m tests.support.gpt2 FILE.npz` stores them, for a machine that cannot download the model.
"""

import sys

import numpy as np

from examples import pretrained

TOKENS = 768


def activations(source):
    """float16 [layers, 3, tokens, heads, 64], from a model's name, its folder, or a stored file."""
    if source.endswith(".npz"):
        return np.load(source)["activations"]

    from pydoc_data.topics import topics

    weights = pretrained.weights(source)
    text = " ".join(topics["execmodel"].split())
    tokens = pretrained.tokenizer(source).encode(text).ids[:TOKENS]

    def linear(x, name):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x, found = weights["wte.weight"][tokens] + weights["wpe.weight"][:TOKENS], []
    for layer in (f"h.{index}" for index in range(12)):
        qkv = linear(norm(x, f"{layer}.ln_1"), f"{layer}.attn.c_attn").reshape(TOKENS, 3, 12, 64)
        found.append(qkv.swapaxes(0, 1))
        q, k, v = qkv.transpose(1, 2, 0, 3)
        logits = np.where(np.tri(TOKENS, dtype=bool), q @ k.mT / 8, -np.inf)
        p = np.exp(logits - logits.max(-1, keepdims=True))
        mixed = (p / p.sum(-1, keepdims=True)) @ v
        x = x + linear(mixed.swapaxes(0, 1).reshape(TOKENS, -1), f"{layer}.attn.c_proj")
        h = linear(norm(x, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
        h = h / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (h + 0.044715 * h * h * h)))
        x = x + linear(h, f"{layer}.mlp.c_proj")

    # Only the true model predicts the text this well.
    guesses = (norm(x, "ln_f") @ weights["wte.weight"].T).argmax(-1)
    assert np.mean(guesses[:-1] == tokens[1:]) > 0.25
    return np.array(found, np.float16)


if __name__ == "__main__":
    np.savez(sys.argv[1], activations=activations("openai-community/gpt2"))
