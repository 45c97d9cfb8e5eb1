"""Trains a byte-level Flax language model with jflash, and lets it write.

python -m examples.language_model [--text FILE] [--size small|gpu] [--steps N]
"""

import argparse
import dataclasses
import functools
import pathlib
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import jflash


@dataclasses.dataclass(frozen=True)
class Size:
    layers: int
    heads: int
    head_size: int
    context: int
    batch: int
    steps: int
    learning_rate: float
    dtype: Any


SIZES = {
    "small": Size(2, 2, 32, context=256, batch=8, steps=500, learning_rate=1e-2, dtype=jnp.float32),
    "gpu": Size(
        6, 4, 128, context=8192, batch=4, steps=200, learning_rate=1e-3, dtype=jnp.bfloat16
    ),
}


def rotary(x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
    """Rotary position embeddings for [B, T, N, H]. Positions are [B, T], by default 0 to T - 1."""
    T, half = x.shape[1], x.shape[-1] // 2
    positions = jnp.arange(T) if positions is None else positions
    angles = positions[..., None, None] * 10_000 ** (-jnp.arange(half) / half)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], -1).astype(x.dtype)


class Transformer(nn.Module):
    size: Size
    attention: Callable[..., jax.Array] = jflash.attention

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        size, width = self.size, self.size.heads * self.size.head_size
        dense = functools.partial(nn.DenseGeneral, use_bias=False, dtype=size.dtype)
        norm = functools.partial(nn.RMSNorm, dtype=size.dtype)
        # In float32: in bf16, the lookup's gradient takes a GPU longer than all the attention.
        x = nn.Embed(256, width)(tokens).astype(size.dtype)
        for _ in range(size.layers):
            normed = norm()(x)
            query, key, value = (dense((size.heads, size.head_size))(normed) for _ in range(3))
            mixed = self.attention(rotary(query), rotary(key), value, is_causal=True)
            x += dense(width, axis=(-2, -1))(mixed)
            x += dense(width)(nn.gelu(dense(4 * width)(norm()(x))))
        return dense(256)(norm()(x)).astype(jnp.float32)


class Trainer:
    """A model and its optimiser. Two with the same size start from the same parameters."""

    def __init__(self, model: Transformer, steps: int) -> None:
        peak = model.size.learning_rate
        schedule = optax.warmup_cosine_decay_schedule(0, peak, steps // 10, steps, peak / 10)
        optimiser = optax.chain(optax.clip_by_global_norm(1), optax.adamw(schedule, b2=0.95))

        def loss_of(parameters: Any, batch: jax.Array) -> jax.Array:
            logits = model.apply(parameters, batch[:, :-1])
            return optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()

        @functools.partial(jax.jit, donate_argnums=(0, 1))
        def update(parameters: Any, moments: Any, batch: jax.Array) -> Any:
            loss, gradients = jax.value_and_grad(loss_of)(parameters, batch)
            updates, moments = optimiser.update(gradients, moments, parameters)
            return optax.apply_updates(parameters, updates), moments, loss

        self._update = update
        self.parameters = jax.jit(model.init)(jax.random.key(0), np.zeros((1, 128), np.int32))
        self._moments = jax.jit(optimiser.init)(self.parameters)

    def step(self, batch: Any) -> jax.Array:
        """Learns from a batch, and returns its loss in nats a byte."""
        self.parameters, self._moments, loss = self._update(self.parameters, self._moments, batch)
        return loss


def default_text() -> bytes:
    """The Python language reference, as `help()` shows it."""
    from pydoc_data.topics import topics

    return "\n".join(topics.values()).encode()


def batches(text: bytes, size: Size, steps: int) -> Iterator[np.ndarray]:
    tokens, random = np.frombuffer(text, np.uint8), np.random.default_rng(0)
    for _ in range(steps):
        starts = random.integers(len(tokens) - size.context, size=(size.batch, 1))
        yield tokens[starts + np.arange(size.context + 1)].astype(np.int32)


def write(model: Transformer, parameters: Any, prompt: bytes, length: int = 256) -> str:
    @jax.jit
    def fill(parameters: Any, tokens: jax.Array) -> jax.Array:
        def one(t: jax.Array, tokens: jax.Array) -> jax.Array:
            logits = jnp.asarray(model.apply(parameters, tokens[None]))[0, t - 1]
            return tokens.at[t].set(jax.random.categorical(jax.random.key(t), logits / 0.7))

        return jax.lax.fori_loop(len(prompt), length, one, tokens)

    tokens = fill(parameters, np.array(list(prompt.ljust(length)), np.int32))
    text = bytes(tokens.tolist()).decode(errors="replace")
    return "".join(c if c.isprintable() or c in "\n\t" else " " for c in text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--text", type=pathlib.Path, help="default: the Python language reference")
    parser.add_argument("--size", choices=SIZES, help="default: gpu on an H100 or H200, else small")
    parser.add_argument("--steps", type=int)
    options = parser.parse_args()
    x = jax.ShapeDtypeStruct((1, 8192, 1, 128), jnp.bfloat16)
    fitting = "gpu" if jflash.explain(x, x, x).implementation == "hopper" else "small"
    size = SIZES[options.size or fitting]
    steps = size.steps if options.steps is None else options.steps
    if steps < 1:
        parser.error("--steps must be at least 1")
    try:
        text = options.text.read_bytes() if options.text else default_text()
    except OSError as error:
        parser.error(f"--text: {error}")
    if len(text) <= size.context:
        parser.error(
            f"--text must be longer than the context, {size.context} bytes: it has {len(text)}"
        )

    x = jax.ShapeDtypeStruct((size.batch, size.context, size.heads, size.head_size), size.dtype)
    device = jax.devices()[0].device_kind
    print(f"{len(text):,} bytes of text, {size.context:,} of context, on {device}")
    print(jflash.explain(x, x, x, is_causal=True), flush=True)
    model = Transformer(size)
    trainer, losses = Trainer(model, steps), []
    for batch in (progress := tqdm(batches(text, size, steps), "training", steps)):
        losses.append(float(trainer.step(batch)))
        progress.set_postfix(loss=f"{losses[-1]:.2f}", refresh=False)
    print(f"The loss went from {losses[0]:.2f} to {np.mean(losses[-10:]):.2f} nats a byte.")
    print("The model writes:\n")
    print(write(model, trainer.parameters, text[:24]))


if __name__ == "__main__":
    main()
