"""A training step of four Llama-3.2-1B layers in Flax, with jflash and with cuDNN."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.case import GIB, Call, Case, Contender, Pass
from examples.language_model import rotary
from jflash.nn.linen import MultiHeadAttention, attention_fn

Attend = Callable[..., jax.Array]
#: The parameters and the optimiser's moments.
State = tuple[optax.Params, optax.OptState]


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
    attention: Attend

    @nn.compact
    def __call__(self, x: jax.Array, positions: jax.Array, ids: jax.Array | None) -> jax.Array:
        size = self.size
        dense = functools.partial(nn.Dense, use_bias=False, dtype=x.dtype)
        norm = functools.partial(nn.RMSNorm, dtype=x.dtype)

        def attend(query: jax.Array, key: jax.Array, value: jax.Array, **_: object) -> jax.Array:
            rotated = [rotary(each, positions) for each in (query, key)]
            return self.attention(*rotated, value, is_causal=True, segment_ids=ids)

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


def with_dense_mask(function: Attend) -> Attend:
    """`jax.nn` takes documents only as a mask. It is told of causality too, to skip tiles."""

    def attend(*qkv: jax.Array, is_causal: bool, segment_ids: jax.Array | None) -> jax.Array:
        ids = segment_ids
        mask = None if ids is None else ids[:, None, :, None] == ids[:, None, None, :]
        return function(*qkv, mask=mask, is_causal=is_causal)

    return attend


def packed(size: Size) -> tuple[np.ndarray, np.ndarray]:
    """Positions and ids, for rows that are cut into documents at random."""
    random = np.random.default_rng(0)
    index = np.arange(size.tokens, dtype=np.int32)
    cuts = (random.choice(index[1:], size.documents - 1, replace=False) for _ in range(size.batch))
    starts = np.array([np.isin(index, each) for each in cuts])
    return index - np.maximum.accumulate(index * starts, 1), starts.cumsum(1, dtype=np.int32)


def _stepper(size: Size, is_packed: bool, attend: Attend, which: Pass) -> Call:
    """Each call is one step of AdamW. It gives the loss and the gradients' norm."""
    shape = 2, size.batch, size.tokens, size.width
    x, target = jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)
    whole = np.arange(size.tokens, dtype=np.int32)[None]
    data = x, target, *jax.device_put(packed(size) if is_packed else (whole, None))
    optimiser = optax.adamw(1e-5)

    def loss_of(
        parameters: optax.Params, x: jax.Array, target: jax.Array, *tokens: jax.Array
    ) -> jax.Array:
        out = jnp.asarray(Layers(size, attend).apply(parameters, x, *tokens), jnp.float32)
        return jnp.square(out - target).mean()

    def update(state: State, *data: jax.Array) -> tuple[State, list[jax.Array]]:
        parameters, moments = state
        loss, gradients = jax.value_and_grad(loss_of)(parameters, *data)
        updates, moments = optimiser.update(gradients, moments, parameters)
        parameters = optax.apply_updates(parameters, updates)
        return (parameters, moments), [loss, optax.tree.norm(gradients)]

    state = _first_state(size, optimiser)
    program = jax.jit(update, donate_argnums=0).lower(state, *data).compile()

    def step() -> list[jax.Array]:
        nonlocal state
        state, measures = program(state, *data)
        return measures

    return Call(step)


def _first_state(size: Size, optimiser: optax.GradientTransformation) -> State:
    parameters = _initial_parameters(size)
    return parameters, jax.jit(optimiser.init)(parameters)


@functools.partial(jax.jit, static_argnums=0)
def _initial_parameters(size: Size) -> optax.Params:
    model = Layers(size, with_dense_mask(jax.nn.dot_product_attention))
    x = jnp.zeros((1, 8, size.width), jnp.bfloat16)
    return model.init(jax.random.key(1), x, jnp.arange(8)[None], None)


def step_case(name: str, size: Size, is_packed: bool, functions: Mapping[str, Attend]) -> Case:
    """The first step with jflash must agree with that of the last function."""
    contenders = {
        each: Contender(
            functools.partial(_stepper, size, is_packed, attend),
            "jflash" if each == "jflash" else "peer",
        )
        for each, attend in functions.items()
    }
    heads = f"{size.heads}/{size.key_heads} x {size.width // size.heads}"
    return Case(
        name,
        f"{size.batch} x {size.tokens:,}, {heads}",
        contenders,
        reference=list(functions)[-1],
        passes=("both",),
        turn=0.2,
        memory=10 * GIB,
        scratch=24 * GIB,
    )


def cases() -> list[Case]:
    cudnn = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    functions: dict[str, Attend] = {
        "jflash": attention_fn(implementation="hopper"),
        "cuDNN": with_dense_mask(cudnn),
    }
    size = Size()
    return [
        step_case("causal", size, False, functions),
        step_case(f"{size.documents} packed documents a row", size, True, functions),
    ]
