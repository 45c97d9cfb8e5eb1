"""What the suites of paged caches share."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence

import numpy as np

from benchmarks import ours_paged, peers
from benchmarks.case import GIB, Case, Contender
from benchmarks.paged import Paged, plain_formula

PAGES = (16, 64)


def decoding(lengths: Sequence[int] | np.ndarray, page: int, **heads: int) -> Paged:
    """One query for each sequence, in enough layers to hide the host, and to fill L2."""
    keys = np.array(lengths, np.int32)
    paged = Paged(np.ones_like(keys), keys, page, **heads)  # type: ignore[arg-type]
    size = paged.cache_bytes
    layers = 32 if size < 2**26 else min(8, max(1, 8 * GIB // size))
    return dataclasses.replace(paged, layers=layers)


def paged_case(
    name: str,
    paged: Paged,
    peer_names: Sequence[str],
    variants: Mapping[str, Contender],
    *,
    more_bytes: int = 0,
) -> Case:
    """jflash beside its variants and these peers. The variants' own caches take `more_bytes`."""
    contenders = {"jflash": ours_paged.contender(paged, "jflash"), **variants}
    contenders |= {peer: peers.paged_contender(peer, paged) for peer in peer_names}
    caches = paged.copies * paged.cache_bytes + more_bytes
    outputs = len(contenders) * paged.layers * int(paged.queries.sum()) * paged.N * paged.Hv * 2
    # JAX's allocator may leave a gap as large as a pool, and the peers have workspaces.
    spare = paged.cache_bytes // 2 + 3 * GIB // 4
    return Case(
        f"{name}, page {paged.page}",
        str(paged),
        contenders,
        functools.partial(plain_formula, paged),
        passes=("forward",),
        flop={"forward": paged.flop},
        bytes=paged.cache_bytes,
        # JAX takes 0.4 ms longer than torch to start and end a turn, and ratios here are near 1.
        turn=0.05,
        is_profiled=paged.is_decoding,
        memory=caches + outputs + spare,
        scratch=3 * GIB // 2,
    )
