"""Lets pretrained BERT fill in each [MASK], as a Flax model on jflash.

python -m examples.bert [--model NAME_OR_FOLDER] [--text TEXT ...]
"""

import argparse
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from examples import pretrained
from jflash.nn.linen import MultiHeadAttention

MODEL = "google-bert/bert-base-uncased"
FIXED = {
    "add_cross_attention": False,
    "hidden_act": "gelu",
    "is_decoder": False,
    "position_embedding_type": "absolute",
    "tie_word_embeddings": True,
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The names and defaults are those of config.json."""

    vocab_size: int = 30522
    max_position_embeddings: int = 512
    type_vocab_size: int = 2
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    layer_norm_eps: float = 1e-12


def _norm(config: Config, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(config.layer_norm_eps, use_fast_variance=False, name=name)


class Block(nn.Module):
    config: Config

    @nn.compact
    def __call__(self, x: jax.Array, lengths: ArrayLike | None) -> tuple[jax.Array, None]:
        config = self.config
        attention = MultiHeadAttention(config.num_attention_heads, name="attention")
        x += attention(x, query_seq_lengths=lengths, key_value_seq_lengths=lengths)
        x = _norm(config, "attention_norm")(x)
        hidden = nn.gelu(nn.Dense(config.intermediate_size, name="up")(x), approximate=False)
        x += nn.Dense(config.hidden_size, name="down")(hidden)
        return _norm(config, "mlp_norm")(x), None


class BertForMaskedLM(nn.Module):
    config: Config

    @nn.compact
    def __call__(
        self, tokens: jax.Array, lengths: ArrayLike | None = None, types: jax.Array | None = None
    ) -> jax.Array:
        """Logits [B, T, vocabulary] for tokens [B, T].

        Tokens past a row's length are padding, and their logits mean nothing. `types` [B, T] are 1
        in the second sentence of a pair.
        """
        config, T = self.config, tokens.shape[1]
        width, context = config.hidden_size, config.max_position_embeddings
        if context < T:
            raise ValueError(f"tokens: the context is {context}, but there are {T}")
        types = jnp.zeros_like(tokens) if types is None else types
        words = nn.Embed(config.vocab_size, width, name="words")
        x = words(tokens) + nn.Embed(config.type_vocab_size, width, name="types")(types)
        x += nn.Embed(context, width, name="positions")(jnp.arange(T))
        # A scan compiles one block, and not each of them.
        blocks = nn.scan(
            Block,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=config.num_hidden_layers,
        )
        x, _ = blocks(config, name="blocks")(_norm(config, "norm")(x), lengths)
        x = _norm(config, "head_norm")(nn.gelu(nn.Dense(width, name="head")(x), approximate=False))
        return words.attend(x) + self.param("bias", nn.initializers.zeros, (config.vocab_size,))


def _parameters(config: Config, stored: dict[str, np.ndarray]) -> dict[str, Any]:
    # The first checkpoints keep TensorFlow's names for a LayerNorm's parameters.
    weights = {
        name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"): array
        for name, array in stored.items()
    }

    def dense(name: str) -> dict[str, np.ndarray]:
        return {"kernel": weights[f"{name}.weight"].T, "bias": weights[f"{name}.bias"]}

    def norm(name: str) -> dict[str, np.ndarray]:
        name += ".LayerNorm"
        return {"scale": weights[f"{name}.weight"], "bias": weights[f"{name}.bias"]}

    def block(name: str) -> dict[str, Any]:
        inputs = {x: dense(f"{name}.attention.self.{x}") for x in ("query", "key", "value")}
        return {
            "attention": pretrained.attention(
                config.num_attention_heads, **inputs, out=dense(f"{name}.attention.output.dense")
            ),
            "attention_norm": norm(f"{name}.attention.output"),
            "up": dense(f"{name}.intermediate.dense"),
            "down": dense(f"{name}.output.dense"),
            "mlp_norm": norm(f"{name}.output"),
        }

    blocks = [block(f"encoder.layer.{i}") for i in range(config.num_hidden_layers)]
    return {
        "words": {"embedding": weights["embeddings.word_embeddings.weight"]},
        "types": {"embedding": weights["embeddings.token_type_embeddings.weight"]},
        "positions": {"embedding": weights["embeddings.position_embeddings.weight"]},
        "norm": norm("embeddings"),
        "blocks": pretrained.stack(blocks),
        "head": dense("cls.predictions.transform.dense"),
        "head_norm": norm("cls.predictions.transform"),
        "bias": weights["cls.predictions.bias"],
    }


def load(source: pretrained.Source = MODEL) -> tuple[BertForMaskedLM, Any]:
    """The model and its variables, from a name on the hub or a folder."""
    model = BertForMaskedLM(pretrained.config(source, Config, "bert", FIXED))
    return model, pretrained.variables(source, functools.partial(_parameters, model.config), model)


def pad(rows: Sequence[Sequence[int]]) -> tuple[np.ndarray, np.ndarray]:
    """The rows as one array, with zeros on the right, and their lengths."""
    lengths = [len(row) for row in rows]
    padded = [[*row] + [0] * (max(lengths) - len(row)) for row in rows]
    return np.array(padded, np.int32), np.array(lengths, np.int32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help=f"a name or a folder; default: {MODEL}")
    parser.add_argument("--text", nargs="+", action="extend", help="one or more texts with [MASK]")
    options = parser.parse_args()
    texts = options.text or ["The capital of France is [MASK].", "Pay [MASK] to me!"]
    if without := [text for text in texts if "[MASK]" not in text]:
        parser.error(f"--text has no [MASK]: {without[0]!r}")
    try:
        model, variables = load(options.model)
        tokenizer = pretrained.tokenizer(options.model)
    except ValueError as error:
        parser.error(f"--model: {error}")
    tokens, lengths = pad([tokenizer.encode(text).ids for text in texts])
    if lengths.max() > (context := model.config.max_position_embeddings):
        parser.error(f"--text must fit the context, {context} tokens: it has {lengths.max()}")

    logits = np.asarray(jax.jit(model.apply)(variables, tokens, lengths))
    for text, row, masked in zip(
        texts, logits, tokens == tokenizer.token_to_id("[MASK]"), strict=True
    ):
        print(text)
        for chances in np.asarray(jax.nn.softmax(row[masked])):
            best = np.argsort(-chances)[:3].tolist()
            print("   ", ", ".join(f"{tokenizer.id_to_token(i)} {chances[i]:.0%}" for i in best))


if __name__ == "__main__":
    main()
