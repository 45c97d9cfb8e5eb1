"""A step's tokens, as arrays bring them: packed end to end, or in a row for each sequence."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jflash._cache import trees
from jflash._cache.ledger import Faults, Ledger
from jflash._jax.numbers import count_at_most
from jflash._jax.opaque import opaque

_TOO_FEW = "the array has fewer tokens than extend's counts"


class Placement(NamedTuple):
    """Whose tokens an array holds. Its leading axes count as one, of n tokens.

    Attributes:
      sequence: [n]. For packed padding, it is the number of sequences.
      number: [n]. Each token's, among those that its sequence has in the step.
      is_real: [n], flags for all but padding.
      fits: [sequences], flags for those whose tokens all lie within the array.
      boundaries: [sequences + 1], of the real tokens when they are packed.
    """

    sequence: jax.Array
    number: jax.Array
    is_real: jax.Array
    fits: jax.Array
    boundaries: jax.Array

    def each(self, x: jax.Array) -> jax.Array:
        """[n], from a value for each sequence."""
        return jnp.asarray(x).at[self.sequence].get(mode="clip")


def is_in_rows(ledger: Ledger, shape: tuple[int, ...]) -> bool:
    """Whether tokens of this shape are [sequences, T]. [tokens] and [1, tokens] are packed."""
    return shape[:-1] == (ledger.sequences,)


@functools.partial(jax.jit, static_argnames="shape")
def place(ledger: Ledger, shape: tuple[int, ...]) -> Placement:
    T = shape[-1]
    counts = ledger.counts
    token = jnp.arange(math.prod(shape), dtype=jnp.int32)
    if is_in_rows(ledger, shape):
        boundaries = _boundaries(jnp.minimum(counts, T))
        sequence, number = jnp.divmod(token, max(T, 1))
        return Placement(sequence, number, number < counts[sequence], counts <= T, boundaries)
    boundaries = _boundaries(jnp.minimum(counts, T + 1))
    fits = (boundaries[1:] <= T) | (counts == 0)
    boundaries = jnp.minimum(boundaries, T)
    sequence = _sequence_of(token, boundaries)
    number = opaque(token - boundaries[sequence])
    return Placement(sequence, number, token < boundaries[-1], fits, boundaries)


def packing(placement: Placement, T: int) -> tuple[jax.Array, jax.Array]:
    """The indices that pack rows of T tokens, and those that bring them back."""
    token = jnp.arange(placement.number.size, dtype=jnp.int32)
    sequence = _sequence_of(token, placement.boundaries)
    to_packed = opaque(sequence * T + token - placement.boundaries[sequence])
    # If there is any padding, the last packed token is padding too.
    to_rows = jnp.where(
        placement.is_real, placement.each(placement.boundaries) + placement.number, token.size - 1
    )
    return to_packed, to_rows


@functools.partial(jax.jit, static_argnames="shape")
def record_write(
    ledger: Ledger, layer: jax.Array, shape: tuple[int, ...]
) -> tuple[Ledger, jax.Array, Faults]:
    """The ledger once a layer has the step, and each token's slot, or -1.

    It changes nothing that attention's schedule depends on, so XLA still merges the layers'.
    """
    placement = place(ledger, shape)
    is_layer = (jnp.arange(ledger.layers) == layer)[:, None]
    is_due = (ledger.pending & is_layer).any(0).all()
    faults = {
        "the layer has no step to write: call extend first, and then write each layer once": (
            jnp.broadcast_to(~is_due, ledger.refused.shape)
        ),
        _TOO_FEW: ~placement.fits & is_due,
    }
    is_stored = placement.is_real & placement.each(ledger.has_step() & placement.fits) & is_due
    slots = ledger.slots(placement.sequence, placement.each(ledger.starts) + placement.number)
    pending = ledger.pending & ~(is_layer & is_due & placement.fits[None])
    ledger = dataclasses.replace(ledger, pending=pending).refusing(faults)
    return ledger, jnp.where(is_stored, slots, -1), faults


@functools.partial(jax.jit, static_argnames="shape")
def check_read(
    ledger: Ledger, layer: jax.Array, shape: tuple[int, ...]
) -> tuple[jax.Array, jax.Array, Faults]:
    """The lengths to attend to, and flags for the tokens whose output must be NaN."""
    placement = place(ledger, shape)
    is_layer = (jnp.arange(ledger.layers) == layer)[:, None]
    is_written = (~ledger.pending & is_layer).any(0)
    is_asking = (ledger.counts > 0) & ~ledger.refused
    faults = {
        "it was refused: resume or release it": (ledger.counts > 0) & ledger.refused,
        "the step is not written to this layer: attend with the cache that write returns": (
            is_asking & ~is_written
        ),
        "it has changed since extend: attend first": is_asking & ~ledger.has_step(),
        _TOO_FEW: is_asking & ~placement.fits,
    }
    is_wrong = ledger.refusing(faults).refused
    lengths = jnp.where(ledger.has_step() & placement.fits, ledger.lengths, 0)
    # Packed padding is nobody's. But a step that lacks its `extend` may be nothing else.
    return lengths, jnp.append(is_wrong, is_wrong.all())[placement.sequence], faults


def positions(ledger: Ledger, shape: tuple[int, ...], mask: object) -> jax.Array:
    placement = place(ledger, shape)
    depth = placement.number
    if (parents := trees.parents_in(mask)) is not None and (D := parents.shape[-1]):
        of_drafts = trees.depths(mask, (ledger.sequences,), D)
        depth = jnp.where(
            depth < D, of_drafts.at[placement.sequence, depth].get(mode="clip"), depth
        )
    return jnp.where(placement.is_real, placement.each(ledger.starts) + depth, 0).reshape(shape)


def _boundaries(counts: jax.Array) -> jax.Array:
    return jnp.cumulative_sum(counts, dtype=jnp.int32, include_initial=True)


def _sequence_of(token: jax.Array, boundaries: jax.Array) -> jax.Array:
    return count_at_most(boundaries[None, 1:], token)[0]
