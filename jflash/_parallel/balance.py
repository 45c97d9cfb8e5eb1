"""Whether contiguous tokens leave some devices more work than swapped ones would."""

import numpy as np

from jflash import _masks
from jflash._api.call import Call
from jflash._masks.ranges import widens_causal
from jflash._ring.order import Order

#: Tokens stay where they are unless the busiest device would have this much more work for it.
_WORTH_A_SWAP = 1.1
#: How many queries stand for a chunk.
_SAMPLES = 16


def is_uneven(call: Call, order: Order) -> bool:
    """By the causal masks and windows that are known at trace time."""
    if order.chunks > 1:
        return False
    swapped = Order(order.shards, 2, is_swapped=True)
    work = _work(call, order.shards)
    as_given = work.reshape(order.shards, 2).sum(1).max()
    after_a_swap = work[swapped.place(*np.indices((order.shards, 2)))].sum(1).max()
    return bool(as_given > _WORTH_A_SWAP * after_a_swap)


def can_be_halved(call: Call) -> bool:
    """Whether half of a device's tokens are whole tokens, and whole blocks of each layout."""
    grains = [(1, 1), *(x for part in _masks.atoms(call.visibility.mask) if (x := part.grain()))]
    return not np.any(np.array(call.sizes.lengths) % (2 * np.array(grains)))


def _work(call: Call, shards: int) -> np.ndarray:
    """For each half of each device's queries, how many keys one of them sees on average."""
    T, S = (shards * count for count in call.sizes.lengths)
    mask, offset = call.visibility.mask, call.visibility.query_offset
    left, right = mask.reach()
    if widens_causal(mask):  # A prefix, say, is as a rule short.
        right = 0
    count = 2 * shards * _SAMPLES
    i = (np.arange(count) + 0.5) * T / count + (offset if isinstance(offset, int) else 0)
    seen = (i + right + 0.5).clip(0, S) - (i - left - 0.5).clip(0, S)
    return seen.reshape(-1, _SAMPLES).mean(1)
