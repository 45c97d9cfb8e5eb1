"""jflash as a contender on a paged cache. Its table, lengths and scales are traced."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

import jflash
from benchmarks.attention import decoding_step
from benchmarks.case import Call, Contender, Pass, Role
from benchmarks.paged import Cache, Paged
from benchmarks.peers import in_jax
from jflash import masks


def contender(
    paged: Paged,
    role: Role = "variant",
    *,
    is_alone: bool = False,
    implementation: str | None = None,
    batch_invariant: bool = False,
    sees_all: bool = False,
) -> Contender:
    """A call that `is_alone` has one layer, which shares its schedule with no other.

    One that `sees_all` ignores the selection of keys.
    """
    layers = 1 if is_alone else paged.layers
    attend = functools.partial(
        jflash.paged_attention,
        scale=paged.softmax_scale,
        value_size=paged.value_size,
        implementation=implementation,
        batch_invariant=batch_invariant,
    )

    def step(query: jax.Array, caches: list[Cache], arrays: dict) -> list[jax.Array]:
        return decoding_step(functools.partial(attend, **arrays), query, caches, layers)

    def latent_step(inputs: list[tuple], arrays: dict) -> list[jax.Array]:
        return [
            attend(query, *cache, mask=None if keys is None else masks.Selected(keys, 1), **arrays)
            for query, cache, keys in inputs
        ]

    def build(which: Pass) -> Call:
        query, caches, (key_scale, value_scale) = paged.operands
        arrays = {
            "page_table": jnp.asarray(paged.table),
            "key_value_seq_lengths": jnp.asarray(paged.lengths),
            "cu_seqlens_q": None if paged.is_decoding else jnp.asarray(paged.query_offsets),
            "key_scale": key_scale,
            "value_scale": value_scale,
        }
        if paged.is_latent:
            keys = jnp.asarray(paged.indices) if paged.selected_keys and not sees_all else None
            # Each layer gets the operands as arguments of its own, or XLA would run only one.
            inputs = [(query, caches[layer % len(caches)], keys) for layer in range(layers)]
            call = in_jax.compiled(latent_step, inputs, arrays)
        else:
            call = in_jax.compiled(step, query, caches[:layers], arrays)
        # The report needs no other device times, and the profiler is slow.
        device_seconds = call.device_seconds if is_alone or role == "jflash" else None
        return dataclasses.replace(call, layers=layers, device_seconds=device_seconds)

    return Contender(build, role)


def unpaged(paged: Paged, *, batch_invariant: bool = False) -> Contender:
    """`attention` on the same whole prompts of one length, gathered beforehand."""
    B, T = len(paged.lengths), int(paged.lengths[0])
    assert (paged.queries == T).all()
    assert (paged.lengths == T).all()
    attend = functools.partial(jflash.attention, is_causal=True, batch_invariant=batch_invariant)

    def step(query: jax.Array, caches: list[Cache]) -> list[jax.Array]:
        outs = decoding_step(attend, query.reshape(B, T, paged.N, paged.H), caches, paged.layers)
        return [out.reshape(query.shape) for out in outs]

    def gathered(pool: jax.Array) -> jax.Array:
        return pool[paged.table].reshape(B, -1, paged.K, paged.H)[:, :T]

    def build(which: Pass) -> Call:
        query, caches, _ = paged.operands
        call = in_jax.compiled(step, query, jax.tree.map(jax.jit(gathered), caches))
        return dataclasses.replace(call, layers=paged.layers)

    return Contender(build, "variant")
