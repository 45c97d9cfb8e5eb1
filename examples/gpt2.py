"""Lets pretrained GPT-2 write, as a Flax model on jflash with a cache of keys and values.

python -m examples.gpt2 [--model NAME_OR_FOLDER] [--prompt TEXT ...] [--tokens N]
                        [--temperature T] [--seed S]
"""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from examples import pretrained
from jflash.nn.linen import MultiHeadAttention

MODEL = "openai-community/gpt2"
FIXED = {
    "activation_function": "gelu_new",
    "add_cross_attention": False,
    "scale_attn_by_inverse_layer_idx": False,
    "scale_attn_weights": True,
    "tie_word_embeddings": True,
}


@dataclasses.dataclass(frozen=True)
class Config:
    """The names and defaults are those of config.json."""

    vocab_size: int = 50257
    n_positions: int = 1024
    n_embd: int = 768
    n_layer: int = 12
    n_head: int = 12
    n_inner: int | None = None
    layer_norm_epsilon: float = 1e-5


def document_positions(segment_ids: ArrayLike) -> jax.Array:
    """Each token's distance from the start of its run of equal ids, and 0 for padding."""
    ids = jnp.asarray(segment_ids)
    index = jnp.arange(ids.shape[1])
    starts = jax.lax.cummax(jnp.where(ids != jnp.roll(ids, 1, 1), index, 0), axis=1)
    return jnp.where(ids < 0, 0, index - starts)


def _norm(config: Config, name: str) -> nn.LayerNorm:
    return nn.LayerNorm(config.layer_norm_epsilon, use_fast_variance=False, name=name)


class Block(nn.Module):
    config: Config
    decode: bool

    @nn.compact
    def __call__(self, x: jax.Array, segment_ids: ArrayLike | None) -> tuple[jax.Array, None]:
        config = self.config
        attention = MultiHeadAttention(
            config.n_head, is_causal=True, decode=self.decode, name="attention"
        )
        x += attention(_norm(config, "attention_norm")(x), segment_ids=segment_ids)
        up = nn.Dense(config.n_inner or 4 * config.n_embd, name="up")
        hidden = nn.gelu(up(_norm(config, "mlp_norm")(x)))
        return x + nn.Dense(config.n_embd, name="down")(hidden), None


class GPT2(nn.Module):
    """With `decode`, each call continues the tokens in the "cache" collection."""

    config: Config
    decode: bool = False

    @nn.compact
    def __call__(self, tokens: jax.Array, segment_ids: ArrayLike | None = None) -> jax.Array:
        """Logits [B, T, vocabulary] for tokens [B, T].

        `segment_ids` tell packed documents apart, and are negative for padding. With a cache they
        cover all of it. A document that is longer than the context turns its row into NaN.
        """
        config, T = self.config, tokens.shape[1]
        if segment_ids is None and config.n_positions < T:
            raise ValueError(f"tokens: the context is {config.n_positions}, but there are {T}")
        start: ArrayLike = 0
        if self.decode:
            seen = self.variable("cache", "seen", jnp.zeros, (), jnp.int32)
            start = seen.value
            if not self.is_initializing():
                seen.value += T
        if segment_ids is None:
            positions = start + jnp.arange(T)
        else:
            positions = jax.lax.dynamic_slice_in_dim(document_positions(segment_ids), start, T, 1)

        words = nn.Embed(config.vocab_size, config.n_embd, name="words")
        x = words(tokens) + nn.Embed(config.n_positions, config.n_embd, name="positions")(positions)
        # A scan compiles one block, and not each of them.
        blocks = nn.scan(
            Block,
            variable_axes={"params": 0, "cache": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=config.n_layer,
        )
        x, _ = blocks(config, self.decode, name="blocks")(x, segment_ids)
        return words.attend(_norm(config, "norm")(x))


def _parameters(config: Config, stored: dict[str, np.ndarray]) -> dict[str, Any]:
    weights = {name.removeprefix("transformer."): array for name, array in stored.items()}

    def layer(name: str, weight: str = "kernel") -> dict[str, np.ndarray]:
        return {weight: weights[f"{name}.weight"], "bias": weights[f"{name}.bias"]}

    def block(name: str) -> dict[str, Any]:
        query, key, value = (
            {kind: np.split(x, 3, -1)[part] for kind, x in layer(f"{name}.attn.c_attn").items()}
            for part in range(3)
        )
        return {
            "attention_norm": layer(f"{name}.ln_1", "scale"),
            "attention": pretrained.attention(
                config.n_head, query=query, key=key, value=value, out=layer(f"{name}.attn.c_proj")
            ),
            "mlp_norm": layer(f"{name}.ln_2", "scale"),
            "up": layer(f"{name}.mlp.c_fc"),
            "down": layer(f"{name}.mlp.c_proj"),
        }

    return {
        "words": {"embedding": weights["wte.weight"]},
        "positions": {"embedding": weights["wpe.weight"]},
        "blocks": pretrained.stack([block(f"h.{i}") for i in range(config.n_layer)]),
        "norm": layer("ln_f", "scale"),
    }


def load(source: pretrained.Source = MODEL) -> tuple[GPT2, Any]:
    """The model and its variables, from a name on the hub or a folder."""
    model = GPT2(pretrained.config(source, Config, "gpt2", FIXED))
    return model, pretrained.variables(source, functools.partial(_parameters, model.config), model)


def empty_cache(model: GPT2, batch: int, length: int) -> Any:
    """The "cache" collection, with room for `length` tokens in each row."""
    tokens = jax.ShapeDtypeStruct((batch, length), jnp.int32)
    shapes = jax.eval_shape(model.clone(decode=True).init, jax.random.key(0), tokens)
    return jax.tree.map(jnp.zeros_like, shapes["cache"])


@functools.partial(jax.jit, static_argnames="model")
def extend(
    model: GPT2, variables: Any, cache: Any, tokens: ArrayLike, segment_ids: ArrayLike | None = None
) -> tuple[jax.Array, Any]:
    """The logits of tokens that follow those in the cache, and the cache with them."""
    logits, changed = model.clone(decode=True).apply(
        {**variables, "cache": cache}, tokens, segment_ids, mutable="cache"
    )
    return logits, changed["cache"]


@functools.partial(jax.jit, static_argnames=("model", "temperature"))
def _generate(
    model: GPT2,
    variables: Any,
    prompts: jax.Array,
    segment_ids: jax.Array,
    keys: jax.Array,
    temperature: float,
) -> jax.Array:
    def step(state: tuple[Any, jax.Array], key: jax.Array) -> tuple[Any, jax.Array]:
        logits, cache = extend(model, variables, *state, segment_ids)
        last = logits[:, -1:]
        token = jax.random.categorical(key, last / temperature) if temperature else last.argmax(-1)
        return (cache, token), token

    state, first = step((empty_cache(model, *segment_ids.shape), prompts), keys[0])
    _, rest = jax.lax.scan(step, state, keys[1:])
    return jnp.concatenate([first, rest[..., 0].T], 1)


def generate(
    model: GPT2,
    variables: Any,
    prompts: Sequence[Sequence[int]],
    count: int,
    temperature: float = 0.0,
    seed: int = 0,
) -> jax.Array:
    """The `count` tokens that follow each prompt. At temperature 0 each is the likeliest."""
    if count < 1 or not prompts or not all(map(len, prompts)):
        raise ValueError("count must be at least 1, and each of the prompts needs a token")
    if not all(0 <= token < model.config.vocab_size for row in prompts for token in row):
        raise ValueError(f"prompts must hold tokens from 0 to {model.config.vocab_size - 1}")
    longest = max(map(len, prompts))
    # Padding on the left lets every row write its next token to the same place in the cache.
    tokens = np.zeros((len(prompts), longest), np.int32)
    segment_ids = np.zeros((len(prompts), longest + count), np.int32)
    for row, prompt in enumerate(prompts):
        padding = longest - len(prompt)
        tokens[row, padding:], segment_ids[row, :padding] = prompt, -1
    keys = jax.random.split(jax.random.key(seed), count)
    return _generate(model, variables, tokens, segment_ids, keys, temperature)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default=MODEL, help=f"a name or a folder; default: {MODEL}")
    parser.add_argument("--prompt", nargs="+", action="extend", help="one or more texts")
    parser.add_argument("--tokens", type=int, default=40, help="how many to write; default: 40")
    parser.add_argument(
        "--temperature", type=float, default=0.8, help="0 takes the likeliest token; default: 0.8"
    )
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")
    if not options.temperature >= 0:
        parser.error("--temperature must be at least 0")
    if not 0 <= options.seed < 2**32:
        parser.error(f"--seed must be from 0 to {2**32 - 1}")
    try:
        model, variables = load(options.model)
        tokenizer = pretrained.tokenizer(options.model)
    except ValueError as error:
        parser.error(f"--model: {error}")

    texts = options.prompt or ["The best thing about attention is"]
    prompts = [tokenizer.encode(text).ids for text in texts]
    longest, context = max(map(len, prompts)), model.config.n_positions
    if not all(prompts):
        parser.error("--prompt must not be empty")
    if longest >= context:
        parser.error(
            f"--prompt must be shorter than the context, {context} tokens: it has {longest}"
        )
    if longest + options.tokens > context:
        parser.error(
            f"--tokens must be at most {context - longest}: "
            f"the context is {context} tokens, and the prompt has {longest}"
        )

    rows = generate(model, variables, prompts, options.tokens, options.temperature, options.seed)
    end = tokenizer.token_to_id("<|endoftext|>")
    for prompt, row in zip(prompts, rows.tolist(), strict=True):
        written = itertools.takewhile(lambda token: token != end, row)
        print(tokenizer.decode([*prompt, *written]), end="\n\n")


if __name__ == "__main__":
    main()
