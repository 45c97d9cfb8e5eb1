"""Times a training step of four Llama-3.2-1B layers in Flax, with jflash and with cuDNN."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jflash
from examples.language_model import rotary
from jflash._selfcheck.timing import take_turns
from jflash.nn.linen import MultiHeadAttention, attention_fn


class Size(NamedTuple):
    layers: int = 4
    width: int = 2048
    heads: int = 32
    key_heads: int = 8
    hidden: int = 8192
    batch: int = 2
    tokens: int = 8192
    documents: int = 12


class Layers(nn.Module):
    """Llama's decoder layers, with float32 parameters and bf16 arithmetic."""

    size: Size
    attention: Callable[..., jax.Array]

    @nn.compact
    def __call__(self, x: jax.Array, positions: jax.Array, ids: jax.Array | None) -> jax.Array:
        size = self.size
        dense = functools.partial(nn.Dense, use_bias=False, dtype=x.dtype)
        norm = functools.partial(nn.RMSNorm, dtype=x.dtype)

        def attend(query: jax.Array, key: jax.Array, value: jax.Array, **_: Any) -> jax.Array:
            query, key = rotary(query, positions), rotary(key, positions)
            return self.attention(query, key, value, is_causal=True, segment_ids=ids)

        for _ in range(size.layers):
            x += MultiHeadAttention(
                size.heads,
                x.dtype,
                use_bias=False,
                attention_fn=attend,
                num_kv_heads=size.key_heads,
            )(norm()(x))
            normed = norm()(x)
            x += dense(size.width)(nn.silu(dense(size.hidden)(normed)) * dense(size.hidden)(normed))
        return x


def by_jax(query: Any, key: Any, value: Any, segment_ids: Any, **options: Any) -> jax.Array:
    """cuDNN takes documents only as a mask. It is told of causality too, so it can skip tiles."""
    ids = segment_ids
    mask = None if ids is None else ids[:, None, :, None] == ids[:, None, None, :]
    return jax.nn.dot_product_attention(query, key, value, mask=mask, **options)


def packed(size: Size) -> tuple[np.ndarray, np.ndarray]:
    """Positions and ids, for rows that are cut into documents at random."""
    random, index = np.random.default_rng(0), np.arange(size.tokens, dtype=np.int32)
    cuts = (random.choice(index[1:], size.documents - 1, replace=False) for _ in range(size.batch))
    starts = np.array([np.isin(index, each) for each in cuts])
    return index - np.maximum.accumulate(index * starts, 1), starts.cumsum(1, dtype=np.int32)


def stepper(model: Layers, parameters: Any, *data: Any) -> Callable[[], tuple[jax.Array, Any]]:
    """Each call is one step of AdamW. It returns the loss and the gradients' norm."""
    optimiser = optax.adamw(1e-5)

    def loss_of(parameters: Any, x: jax.Array, target: jax.Array, *tokens: Any) -> jax.Array:
        out = jnp.asarray(model.apply(parameters, x, *tokens), jnp.float32)
        return jnp.square(out - target).mean()

    @functools.partial(jax.jit, donate_argnums=0)
    def update(state: Any, *data: Any) -> Any:
        loss, gradients = jax.value_and_grad(loss_of)(state[0], *data)
        updates, moments = optimiser.update(gradients, state[1], state[0])
        return (optax.apply_updates(state[0], updates), moments), (loss, optax.tree.norm(gradients))

    state = jax.tree.map(jnp.copy, parameters), jax.jit(optimiser.init)(parameters)

    def step() -> Any:
        nonlocal state
        state, measures = update(state, *data)
        return measures

    return step


def compare(size: Size, contenders: dict[str, Callable[..., jax.Array]], rounds: int) -> None:
    """The first contender is held against the second."""
    shape = 2, size.batch, size.tokens, size.width
    x, target = jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)
    whole = np.arange(size.tokens, dtype=np.int32)[None]
    plain = Layers(size, by_jax)
    parameters = jax.jit(plain.init)(jax.random.key(1), x[:, :8], whole[:, :8], None)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {size}")
    for case, tokens in {"causal": (whole, None), "packed": packed(size)}.items():
        data = x, target, *jax.device_put(tokens)
        steps = {
            name: stepper(Layers(size, f), parameters, *data) for name, f in contenders.items()
        }
        firsts = np.array([step() for step in steps.values()])
        if not np.allclose(firsts[0], firsts[1], rtol=0.01, atol=0):
            raise SystemExit(f"{case}: the losses and the gradients' norms disagree: {firsts}")
        seconds = take_turns(steps, rounds, window=0.2)
        times = ", ".join(f"{name} {1e3 * each:.2f} ms" for name, each in seconds.items())
        ours, theirs = seconds.values()
        print(f"{case}: {times} a step, {theirs / ours:.3f}x", flush=True)


def main() -> None:
    x = jax.ShapeDtypeStruct((1, 8192, 1, 64), jnp.bfloat16)
    if jflash.explain(x, x, x).implementation != "hopper":
        raise SystemExit("This benchmark needs an H100 or H200.")
    contenders: dict[str, Any] = {
        "jflash": attention_fn(implementation="hopper"),
        "cuDNN": functools.partial(by_jax, implementation="cudnn"),
    }
    compare(Size(), contenders, rounds=15)


if __name__ == "__main__":
    main()
