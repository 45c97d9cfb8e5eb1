"""A problem's keys and values, as the forward kernels load them."""

import jax

from jflash._backends.mosaic.sequence_tensor import SequenceTensor
from jflash._backends.mosaic.tensor import GlobalTensor, Tensor
from jflash._problem.problem import Problem
from jflash._schedule import idle_tokens
from jflash._schedule.row_tiles import RowTiles
from jflash._schedule.sequence_keys import KeyTiles
from jflash._sizes import Side


def tensors(
    problem: Problem, row_tiles: RowTiles, key_tiles: KeyTiles | None, width: int
) -> tuple[Tensor, Tensor]:
    """For tiles of this many keys."""
    if row_tiles.sequence is not None:
        return SequenceTensor.both(problem, row_tiles, key_tiles, width)
    idle = idle_tokens.find(problem, Side.KEY)
    of_keys = idle if problem.terms.may_hide or problem.is_quantised else None
    if problem.kv.is_latent:
        return (GlobalTensor.of(problem.key, idle, width),) * 2
    return GlobalTensor.of(problem.key, of_keys, width), GlobalTensor.of(problem.value, idle, width)


def scales(problem: Problem) -> tuple[jax.Array | None, jax.Array | None]:
    """Each with the two axes of a `StoredRow`, and then the heads."""
    both = problem.kv.scales
    return jax.tree.map(lambda x: x[0], both) if problem.kv.is_paged else both
