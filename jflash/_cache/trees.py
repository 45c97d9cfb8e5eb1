"""Positions in a tree of drafts. A draft is stored at its number, but stands at its depth."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jflash import _checks, _masks
from jflash._jax.numbers import as_int32
from jflash._jax.opaque import opaque


def parents_in(mask: object) -> jax.Array | None:
    if not isinstance(mask, _masks.Mask):
        return None
    trees = [x for part in _masks.atoms(mask) if (x := part.parents_of_drafts()) is not None]
    if len(trees) > 1:
        raise ValueError(f"mask can hold only one tree of drafts, got {mask}")
    return trees[0] if trees else None


def depths(mask: object, rows: tuple[int, ...], T: int) -> jax.Array:
    """[*rows, T]: how far after a step's start its tokens stand, under this mask."""
    parents = parents_in(mask)
    order = jnp.broadcast_to(jnp.arange(T, dtype=jnp.int32), (*rows, T))
    if parents is None:
        return order
    D = parents.shape[-1]
    _checks.check_broadcasts(f"the parents of mask {mask}", parents.shape, rows, (D,))
    of_drafts = _depths(opaque(as_int32(parents)))[..., :T]
    of_drafts = of_drafts if rows else of_drafts.ravel()
    return jnp.concatenate([jnp.broadcast_to(of_drafts, order[..., :D].shape), order[..., D:]], -1)


def check_reads_no_distance(options: Mapping[str, Any]) -> None:
    """Attention measures a distance between the places where two tokens are stored."""
    if parents_in(options.get("mask")) is None:
        return
    found = [x for x in ("local_window_size", "alibi_slopes") if options.get(x) is not None]
    if found or any(x.window() for x in _masks.atoms(options["mask"])):
        what = "ALiBi" if "alibi_slopes" in found else "a window"
        raise ValueError(
            f"a tree of drafts cannot be verified with {what}, which would count a draft's number "
            "and not its depth. Verify a chain of drafts, which needs no mask"
        )


def _depths(parents: jax.Array) -> jax.Array:
    """Each round adds the depth of the ancestor reached so far, and so doubles the reach."""
    depth = (parents >= 0).astype(jnp.int32)
    for _ in range(max(parents.shape[-1] - 1, 0).bit_length()):
        depth_above, further = (
            jnp.take_along_axis(x, parents.clip(0), -1, mode="clip") for x in (depth, parents)
        )
        depth += jnp.where(parents >= 0, depth_above, 0)
        parents = jnp.where(parents >= 0, further, -1)
    return depth
