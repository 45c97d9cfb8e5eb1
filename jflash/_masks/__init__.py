"""The kinds of mask: what a user says about which keys each query sees.

A kind is a class that holds its data and answers the questions in `rules`. Outside this folder,
only `_schedule` tells kinds apart, to turn each into the tests that kernels run.

Pickles name these classes, by this path or by that of their own module, so both must stay.
"""

from jflash._masks.base import (
    Booleans,
    Complement,
    Intersection,
    Joined,
    Mask,
    Union,
    arrays_in,
    as_mask,
    atoms,
    factors,
    map_atoms,
)
from jflash._masks.blocks import Blocks, ListedBlocks
from jflash._masks.function import FromFunction
from jflash._masks.neighborhood import Neighborhood
from jflash._masks.ranges import Causal, Prefix, Window, widens_causal
from jflash._masks.segments import Segments
from jflash._masks.selected import Selected
from jflash._masks.stored import StoredBlocks
from jflash._masks.tree import Tree

__all__ = [
    "Blocks",
    "Booleans",
    "Causal",
    "Complement",
    "FromFunction",
    "Intersection",
    "Joined",
    "ListedBlocks",
    "Mask",
    "Neighborhood",
    "Prefix",
    "Segments",
    "Selected",
    "StoredBlocks",
    "Tree",
    "Union",
    "Window",
    "arrays_in",
    "as_mask",
    "atoms",
    "factors",
    "map_atoms",
    "widens_causal",
]
