"""Calls for schedules that follow a list of tiles, which calls this small would not get."""

import contextlib
from unittest import mock

from jflash._schedule import tile_lists
from tests.support.cases import CAUSAL, Case, ints, lengths
from tests.support.with_reference import prefix, random_indices, selected, window


@contextlib.contextmanager
def always_listing():
    """Give it shapes of its own: what was traced outside it keeps the other schedule."""
    with mock.patch.multiple(tile_lists, FEW_TILES=0, DENSE_SHARE=0):
        yield


_WITH_AN_EMPTY_ROW = random_indices(4, 2, 2, 3, 2)
_WITH_AN_EMPTY_ROW[:, :, 1] = -1

LISTED_CASES = {
    "ragged_listed_by_key_head": Case(
        dict(B=2, T=309, S=397, N=4, K=2, H=64),
        {"mask": selected(_WITH_AN_EMPTY_ROW, 128)} | lengths(keys=(397, 290)),
    ),
    "ragged_listed_or_ranges": Case(
        dict(B=2, T=391, N=1, H=128),
        CAUSAL
        | {"mask": selected(random_indices(17, 25, 1), (16, 24)) | window(9, 0) | prefix(2)}
        | {"query_offset": ints(0, -140), "reproducible": True},
    ),
}
