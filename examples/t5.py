"""Lets pretrained T5 translate or summarise, as a Flax model on jflash with a relative bias.

python -m examples.t5 [--model NAME_OR_FOLDER] [--text TEXT ...] [--tokens N]
"""

import argparse
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

import jflash
from examples import pretrained
from examples.bert import pad
from jflash.nn.linen import MultiHeadAttention

MODEL = "google-t5/t5-small"
FIXED = {"feed_forward_proj": "relu", "scale_decoder_outputs": True, "tie_word_embeddings": True}

#: The keys and the values that the decoder's layers see of the source, [layers, B, S, N, H].
Memory = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Config:
    """The names and defaults are those of config.json."""

    vocab_size: int = 32128
    d_model: int = 512
    d_kv: int = 64
    d_ff: int = 2048
    num_layers: int = 6
    num_decoder_layers: int | None = None
    num_heads: int = 8
    relative_attention_num_buckets: int = 32
    relative_attention_max_distance: int = 128
    layer_norm_epsilon: float = 1e-6
    decoder_start_token_id: int = 0
    eos_token_id: int = 1

    def layers(self, is_decoder: bool) -> int:
        return (is_decoder and self.num_decoder_layers) or self.num_layers


def bucket(config: Config, is_decoder: bool, i: jax.Array, j: jax.Array) -> jax.Array:
    """Which bias query i gives key j. The encoder has half of the buckets for later keys.

    Each short distance has a bucket of its own, and longer ones share ever wider buckets.
    """
    count = config.relative_attention_num_buckets // (1 if is_decoder else 2)
    short = count // 2
    distance = jnp.maximum(i - j, 0) if is_decoder else abs(i - j)
    growth = math.log(config.relative_attention_max_distance / short) / (count - short)
    # Some distances lie on an edge, where a device's rounding must not decide.
    steps = jnp.log(jnp.maximum(distance, short) / short) / growth + 1e-4
    long = jnp.minimum(short + steps.astype(jnp.int32), count - 1)
    found = jnp.where(distance < short, distance, long)
    return found if is_decoder else jnp.where(j > i, count + found, found)


def relative_bias(config: Config, is_decoder: bool, table: jax.Array) -> Callable[..., jax.Array]:
    """A `score_mod` that adds the biases of a table, [buckets, N]."""
    table = jnp.asarray(table)
    return lambda score, b, n, i, j: score + table[bucket(config, is_decoder, i, j), n]


def _norm(config: Config, name: str) -> nn.RMSNorm:
    return nn.RMSNorm(config.layer_norm_epsilon, name=name)


class Block(nn.Module):
    """A layer of the encoder, or with `memory` of the decoder. T5 does not scale its logits."""

    config: Config
    decode: bool

    @nn.compact
    def __call__(
        self, x: jax.Array, memory: Memory | None, table: jax.Array, lengths: ArrayLike | None
    ) -> tuple[jax.Array, None]:
        """`lengths` are the source's. The target needs none, as its padding is in the future."""
        config = self.config
        is_decoder = memory is not None
        attention = MultiHeadAttention(
            config.num_heads,
            qkv_features=config.num_heads * config.d_kv,
            use_bias=False,
            scale=1.0,
            is_causal=is_decoder,
            decode=self.decode,
            name="attention",
        )
        own_lengths = None if is_decoder else lengths
        x += attention(
            _norm(config, "attention_norm")(x),
            score_mod=relative_bias(config, is_decoder, table),
            query_seq_lengths=own_lengths,
            key_value_seq_lengths=own_lengths,
        )
        if memory is not None:
            heads = nn.DenseGeneral((config.num_heads, config.d_kv), use_bias=False, name="query")
            query = heads(_norm(config, "query_norm")(x))
            seen = jflash.attention(query, *memory, scale=1.0, key_value_seq_lengths=lengths)
            x += nn.DenseGeneral(config.d_model, (-2, -1), use_bias=False, name="out")(seen)
        up = nn.Dense(config.d_ff, use_bias=False, name="up")
        hidden = nn.relu(up(_norm(config, "mlp_norm")(x)))
        return x + nn.Dense(config.d_model, use_bias=False, name="down")(hidden), None


class Stack(nn.Module):
    """The encoder, or with `memory` the decoder. Its layers share one table of biases."""

    config: Config
    decode: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, memory: Memory | None, lengths: ArrayLike | None) -> jax.Array:
        config = self.config
        shape = config.relative_attention_num_buckets, config.num_heads
        table = self.param("table", nn.initializers.zeros, shape)
        # A scan compiles one block, and not each of them.
        blocks = nn.scan(
            Block,
            variable_axes={"params": 0, "cache": 0},
            split_rngs={"params": True},
            in_axes=(0, nn.broadcast, nn.broadcast),
            length=config.layers(is_decoder=memory is not None),
        )
        x, _ = blocks(config, self.decode, name="blocks")(x, memory, table, lengths)
        return _norm(config, "norm")(x)


class T5(nn.Module):
    """With `decode`, each call of `predict` continues the target in the "cache" collection."""

    config: Config
    decode: bool = False

    def setup(self) -> None:
        config = self.config
        self.words = nn.Embed(config.vocab_size, config.d_model)
        self.encoder = Stack(config)
        shape = 2, config.layers(is_decoder=True), config.num_heads, config.d_kv
        self.memory = nn.DenseGeneral(shape, use_bias=False)
        self.decoder = Stack(config, self.decode)

    def __call__(
        self, source: jax.Array, target: jax.Array, lengths: ArrayLike | None = None
    ) -> jax.Array:
        """Logits [B, T, vocabulary] of what follows each token of the target [B, T].

        Tokens of the source [B, S] past a row's length are padding.
        """
        return self.predict(self.encode(source, lengths), target, lengths)

    def encode(self, source: jax.Array, lengths: ArrayLike | None) -> Memory:
        """It projects for all of the decoder's layers, so that no step of decoding has to."""
        encoded = self.encoder(self.words(source), None, lengths)
        keys, values = jnp.moveaxis(self.memory(encoded), (2, 3), (0, 1))
        return keys, values

    def predict(self, memory: Memory, target: jax.Array, lengths: ArrayLike | None) -> jax.Array:
        x = self.decoder(self.words(target), memory, lengths)
        return self.words.attend(x * self.config.d_model**-0.5)


def _parameters(config: Config, weights: dict[str, np.ndarray]) -> dict[str, Any]:
    heads = config.num_heads, config.d_kv

    def dense(name: str) -> dict[str, np.ndarray]:
        return {"kernel": weights[f"{name}.weight"].T}

    def to_heads(name: str) -> dict[str, np.ndarray]:
        return {"kernel": dense(name)["kernel"].reshape(-1, *heads)}

    def from_heads(name: str) -> dict[str, np.ndarray]:
        return {"kernel": dense(name)["kernel"].reshape(*heads, -1)}

    def norm(name: str) -> dict[str, np.ndarray]:
        return {"scale": weights[f"{name}layer_norm.weight"]}

    def block(name: str, is_decoder: bool) -> dict[str, Any]:
        own = f"{name}.0.SelfAttention"
        mlp = f"{name}.{2 if is_decoder else 1}"
        inputs = {x: to_heads(f"{own}.{x[0]}") for x in ("query", "key", "value")}
        found = {
            "attention_norm": norm(f"{name}.0."),
            "attention": {**inputs, "out": from_heads(f"{own}.o")},
            "mlp_norm": norm(f"{mlp}."),
            "up": dense(f"{mlp}.DenseReluDense.wi"),
            "down": dense(f"{mlp}.DenseReluDense.wo"),
        }
        if is_decoder:
            found["query_norm"] = norm(f"{name}.1.")
            found["query"] = to_heads(f"{name}.1.EncDecAttention.q")
            found["out"] = from_heads(f"{name}.1.EncDecAttention.o")
        return found

    def stack(name: str, is_decoder: bool) -> dict[str, Any]:
        layers = [f"{name}.block.{i}.layer" for i in range(config.layers(is_decoder))]
        return {
            "table": weights[f"{layers[0]}.0.SelfAttention.relative_attention_bias.weight"],
            "blocks": pretrained.stack([block(layer, is_decoder) for layer in layers]),
            "norm": norm(f"{name}.final_"),
        }

    names = [f"decoder.block.{i}.layer.1.EncDecAttention" for i in range(config.layers(True))]
    memory = np.array([[to_heads(f"{name}.{x}")["kernel"] for name in names] for x in "kv"])
    return {
        "words": {"embedding": weights["shared.weight"]},
        "encoder": stack("encoder", is_decoder=False),
        "memory": {"kernel": np.moveaxis(memory, 2, 0)},
        "decoder": stack("decoder", is_decoder=True),
    }


def load(source: pretrained.Source = MODEL) -> tuple[T5, Any]:
    """The model and its variables, from a name on the hub or a folder."""
    model = T5(pretrained.config(source, Config, "t5", FIXED))
    convert = functools.partial(_parameters, model.config)
    return model, pretrained.variables(source, convert, model, inputs=2)


@functools.partial(jax.jit, static_argnames=("model", "count"))
def _generate(
    model: T5, variables: Any, source: jax.Array, lengths: jax.Array, count: int
) -> jax.Array:
    """The start token and `count` more. It stops once every row has ended."""
    config = model.config
    decoder = model.clone(decode=True)
    memory = model.apply(variables, source, lengths, method="encode")
    tokens = jnp.full((len(source), 1 + count), config.decoder_start_token_id, jnp.int32)
    shapes = jax.eval_shape(decoder.init, jax.random.key(0), source, tokens[:, :count])

    def goes_on(state: tuple[Any, ...]) -> jax.Array:
        position, _, has_ended, _ = state
        return (position < count) & ~has_ended.all()

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        position, tokens, has_ended, cache = state
        last = tokens[:, position, None]
        logits, cache = decoder.apply(
            variables | cache, memory, last, lengths, method="predict", mutable="cache"
        )
        token = logits[:, 0].argmax(-1).astype(jnp.int32)
        has_ended |= token == config.eos_token_id
        return position + 1, tokens.at[:, position + 1].set(token), has_ended, cache

    cache = {"cache": jax.tree.map(jnp.zeros_like, shapes["cache"])}
    return jax.lax.while_loop(goes_on, step, (0, tokens, jnp.zeros(len(source), bool), cache))[1]


def generate(
    model: T5, variables: Any, sources: Sequence[Sequence[int]], count: int
) -> list[list[int]]:
    """For each source, the likeliest token of each step: `count`, or up to the end token."""
    config = model.config
    if count < 1 or not sources or not all(map(len, sources)):
        raise ValueError("count must be at least 1, and each of the sources needs a token")
    if not all(0 <= token < config.vocab_size for row in sources for token in row):
        raise ValueError(f"sources must hold tokens from 0 to {config.vocab_size - 1}")
    rows = _generate(model, variables, *pad(sources), count)[:, 1:].tolist()
    end = config.eos_token_id
    return [row[: row.index(end) + 1] if end in row else row for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help=f"a name or a folder; default: {MODEL}")
    parser.add_argument(
        "--text", nargs="+", action="extend", help='texts after a task, such as "summarize: ..."'
    )
    parser.add_argument("--tokens", type=int, default=60, help="the most to write; default: 60")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    texts = options.text or ["translate English to German: Pay attention to the last word."]
    if not all(text.strip() for text in texts):
        parser.error("--text must not be empty")
    try:
        model, variables = load(options.model)
        tokenizer = pretrained.tokenizer(options.model)
    except ValueError as error:
        parser.error(f"--model: {error}")
    sources = [tokenizer.encode(text).ids for text in texts]
    for row in generate(model, variables, sources, options.tokens):
        print(tokenizer.decode([token for token in row if token != model.config.eos_token_id]))


if __name__ == "__main__":
    main()
