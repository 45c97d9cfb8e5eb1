"""Finds the tokens that take no part: keys that no query sees, and queries that see no key.

Padding is among them, and so are a cache's unwritten slots. Their weights are zero, but zero times
NaN is NaN. So a back end reads zeros in their place. A token is idle only if it is in all heads.
"""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jflash import _masks
from jflash._functions.hiding import shown_by
from jflash._jax.numbers import INT32_MAX, Numeric, array_module, ceil_div
from jflash._masks import Mask, function
from jflash._masks.rules import Strip
from jflash._problem.problem import Problem
from jflash._problem.terms import bias_row
from jflash._problem.visibility import outside, per_row
from jflash._schedule import partners
from jflash._schedule.bit_table import BitTable, with_partners
from jflash._schedule.conditions import Grid, Range, with_heads
from jflash._schedule.from_mask import SCORES_AT_ONCE, Translator
from jflash._schedule.hidden_distances import HiddenDistances
from jflash._schedule.needed import Needed
from jflash._schedule.strips import ScoreMatrix, ScoreStrip, axis_of
from jflash._sizes import Side

#: A mask that is a union of more intersections than this is evaluated on every score.
_MOST_TERMS = 16
#: Up to this many scores in a batch row, comparing all ids is faster than sorting them.
MOST_COMPARED = 2**24


class ActiveRun(NamedTuple):
    """All tokens outside [start, stop) are idle. Each is [B or 1, 1, 1], and None stands for 0."""

    start: Numeric | None
    stop: Numeric


@dataclasses.dataclass(frozen=True, repr=False)
class _MatrixBias(Mask):
    """Where the problem's bias is not -inf. That is too large to make whole."""

    problem: Problem

    def sees(self, strip: Strip) -> jax.Array:
        problem = self.problem
        bias = strip.cut(problem.terms.bias)
        _, by_head = problem.visibility.varies()
        if not by_head:  # This reads a bias at the speed of a copy.
            bias = bias.astype(jnp.float32).max(1, keepdims=True)
        shown = bias != -jnp.inf
        B = problem.sizes.B
        if len(shown) in (1, B):
            return shown
        return shown[bias_row(problem.terms.bias_batch, jnp.arange(B, dtype=jnp.int32))]


#: None if no token can be idle, one run of active tokens, or booleans [B or 1, tokens].
Idle: TypeAlias = ActiveRun | jax.Array | None


def find(problem: Problem, side: Side) -> Idle:
    """Among one side's tokens, in a problem with one batch axis."""
    if side == Side.KEY and (distances := HiddenDistances.of(problem)) is not None:
        return distances.idle_keys(lambda each: flags(_find(each, side), each.sizes.S))
    return _find(problem, side)


def find_flags(problem: Problem, side: Side) -> jax.Array | None:
    """`find`, as booleans [B or 1, tokens]."""
    return flags(find(problem, side), problem.sizes.lengths[side])


def _find(problem: Problem, side: Side) -> Idle:
    parts = _masks.factors(problem.visibility.mask)
    if side == Side.KEY and (needed := [x for x in parts if isinstance(x, Needed)]):
        return needed[0].idle_keys
    mask: Mask = _masks.Intersection(tuple(x for x in parts if not isinstance(x, Needed)))
    search = _Search(problem, side)
    if side == Side.KEY:
        mask = _masks.Intersection.of(mask, *search.masks_of_terms())
    if _count_terms(mask) > _MOST_TERMS:
        return ~search.among_all_scores(mask).any(1)

    terms = sorted(_terms(mask), key=lambda atoms: not _are_ranges(atoms))
    if len(terms) == 1 and _are_ranges(terms[0]) and problem.visibility.boundaries is None:
        return search.active_run(mask)
    takes_part: Numeric = np.zeros((1, search.own.count), bool)
    for atoms in terms:
        takes_part = takes_part | search.in_intersection(atoms).any(1)
        if isinstance(takes_part, np.ndarray) and takes_part.all():
            return None
    return jnp.asarray(~takes_part)


def in_sequences(problem: Problem) -> tuple[Range, jax.Array | None]:
    """Among the keys of packed or paged sequences.

    Returns:
      For each sequence, [B or 1, sequences], a run of its keys outside which all are idle. Then
      if others may be too, booleans for all that are: [B or 1, S] for packed keys, and
      [sequences, S] for pages.
    """
    # In decoding, a search of all scores costs less than a branch.
    is_prefill = problem.kv.is_paged and not problem.visibility.has_single_queries
    run, idle = _in_sequences(problem)
    if is_prefill and (distances := HiddenDistances.of(problem)) is not None:
        idle = distances.idle_keys(lambda each: _in_sequences(each)[1])
        idle |= _outside(run, problem.sizes.S)
    return run, idle


def _in_sequences(problem: Problem) -> tuple[Range, jax.Array | None]:
    visibility = problem.visibility
    mask = visibility.mask
    if (score_mod := problem.terms.score_mod) and (shown := shown_by(score_mod)) is not None:
        mask = _masks.Intersection.of(mask, _masks.FromFunction.of_traced(shown))
    parts = _masks.factors(mask)
    run = _seen_by_sequences(problem, [x for x in parts if x.is_range])
    if all(x.is_range for x in parts):
        return run, None
    if not problem.kv.is_paged:
        return run, find_flags(problem, Side.KEY)
    if _count_terms(mask) > _MOST_TERMS or not all(map(_are_ranges, terms := _terms(mask))):
        return run, ~_Search(problem, Side.QUERY).by_sequence(mask)
    runs = (_seen_by_sequences(problem, atoms) for atoms in terms)
    return run, functools.reduce(operator.and_, (_outside(x, problem.sizes.S) for x in runs))


def _outside(run: Range, S: int) -> jax.Array:
    """The keys outside each paged sequence's run, [sequences, S]."""
    return outside(run.lo[0], run.hi[0], S)


def _seen_by_sequences(problem: Problem, ranges: list[Mask]) -> Range:
    """Neighbours' ranges touch, so a sequence's run goes from its first query's to its last's."""
    visibility = problem.visibility
    S = problem.sizes.S
    firsts = visibility.first_tokens(Side.QUERY, problem.sizes.lengths)
    queries = firsts.extent - firsts.surplus
    extent = jnp.where(queries > 0, firsts.extent, 0)
    rows = dataclasses.replace(firsts, origin=per_row(0), extent=extent)
    keys = visibility.keys_of_any_sequence(S, 1)
    translator = Translator(rows, keys, False, Grid(1, S, 1), None, None, span=queries - 1)
    found = translator.whole(_masks.Intersection(tuple(ranges)))
    assert isinstance(found, Range)
    return Range(found.lo[:, 0], found.hi[:, 0])


def flags(idle: Idle, count: int) -> jax.Array | None:
    """As booleans, for this many tokens."""
    if not isinstance(idle, ActiveRun):
        return idle
    index = jnp.arange(count, dtype=jnp.int32)[None]
    is_after = index >= idle.stop[:, 0]
    return is_after if idle.start is None else is_after | (index < idle.start[:, 0])


def _count_terms(mask: Mask) -> int:
    if not isinstance(mask, _masks.Joined):
        return 1
    counts = map(_count_terms, mask.parts)
    return sum(counts) if isinstance(mask, _masks.Union) else math.prod(counts)


def _terms(mask: Mask) -> list[list[Mask]]:
    """The mask as a union of intersections."""
    if not isinstance(mask, _masks.Joined):
        return [[mask]]
    parts = list(map(_terms, mask.parts))
    if isinstance(mask, _masks.Union):
        return list(itertools.chain(*parts))
    return [list(itertools.chain(*choice)) for choice in itertools.product(*parts)]


def _are_ranges(atoms: list[Mask]) -> bool:
    return all(x.is_range for x in atoms)


class _Search:
    """Looks for a partner on the other side for each of one side's own tokens.

    Its methods say which have one, as [B or 1, N or 1, tokens]. It takes linear time where the
    schedule does.
    """

    def __init__(self, problem: Problem, side: Side) -> None:
        self.problem = problem
        self.side = side
        self.scores = ScoreMatrix.of(problem)
        self.tokens = self.scores.tokens
        self.own = self.tokens[side]
        self.other = self.tokens[side.other]

    def masks_of_terms(self) -> Iterator[Mask]:
        """Where the bias and the `score_mod` are not -inf."""
        terms = self.problem.terms
        is_packed = self.problem.visibility.boundaries is not None
        if terms.has_matrix_bias:
            yield _MatrixBias(self.problem)
        elif terms.bias is not None:
            yield _masks.Booleans(terms.bias != -jnp.inf)
        if terms.score_mod is not None and (shown := shown_by(terms.score_mod)) is not None:
            mask = _masks.FromFunction.of_traced(shown)
            by_query = shown.reads(function.QUERY) or (is_packed and shown.reads(function.ROW))
            yield mask if by_query else _masks.Booleans(mask.sees(self._strip(0, 1)))

    def active_run(self, mask: Mask) -> ActiveRun | None:
        """For one range. Neighbours' ranges touch, so together the other side's make one."""
        lo, hi = self.scores.range_of(mask, self.side.other)
        xp = array_module(lo, hi)
        start = xp.where(lo < hi, lo, INT32_MAX).min(2)
        stop = hi.max(2)
        if self.problem.visibility.starts_at_zero(self.side.other):
            start = np.zeros((1, 1), np.int32)
        is_from_zero = isinstance(start, np.ndarray) and not start.any()
        if is_from_zero and xp is np and stop.min() == self.own.count:
            return None
        return ActiveRun(
            None if is_from_zero else xp.minimum(start, stop)[..., None], stop[..., None]
        )

    def in_intersection(self, atoms: list[Mask]) -> Numeric:
        ranges = _masks.Intersection(tuple(x for x in atoms if x.is_range))
        lo, hi = reach = self.scores.range_of(ranges, self.side)
        # Arrays that hide tokens of only one side, and the other parts.
        own: list[jax.Array] = []
        others: list[jax.Array] = []
        of_pairs: list[Mask] = []
        rest: list[Any] = []
        for part in atoms:
            if (
                isinstance(part, _masks.Booleans)
                and part.array.shape[axis_of(self.side.other)] == 1
            ):
                own.append(part.array.squeeze(axis_of(self.side.other)))
                continue
            of_pairs.append(part)
            if isinstance(part, _masks.Booleans) and part.array.shape[axis_of(self.side)] == 1:
                others.append(part.array.squeeze(axis_of(self.side)))
            elif not part.is_range:
                rest.append(part)
        are_segments = all(isinstance(x, _masks.Segments) for x in rest)
        is_there = functools.reduce(operator.and_, others) if others else None

        if not rest:
            found = (
                lo < hi if is_there is None else partners.any_set(is_there[:, :, None], 0, reach)
            )
        elif are_segments and not others and self._sees_itself(ranges, rest):
            found = functools.reduce(operator.and_, (x.ids[:, None] >= 0 for x in rest))
        elif are_segments and self.own.count * self.other.count > MOST_COMPARED:
            found = self._in_segments(rest, is_there, reach)
        elif all(isinstance(x, BitTable) for x in rest):
            keys = self.scores.range_of(ranges, Side.QUERY)
            found = with_partners(rest, keys, is_there, self.side, self.problem.sizes.S)
        elif not others and len(rest) == 1 and partners.can_search(rest[0]):
            found = partners.search(rest[0], self.tokens, self.side, reach)
            found = with_heads(found, self.problem.sizes.N) if own else found
        else:
            found = self.among_all_scores(_masks.Intersection(tuple(of_pairs)))
        return functools.reduce(operator.and_, own, found)

    def among_all_scores(self, mask: Mask) -> jax.Array:
        count = self.other.count
        axis = axis_of(self.side.other)
        whole = _masks.Intersection((_masks.Intersection(()), mask))  # The first is the sequence.
        size = jax.eval_shape(lambda: whole.sees(self._strip(0, 1))).size
        if any(isinstance(x, _MatrixBias) for x in _masks.atoms(mask)):
            size = max(size, self.problem.terms.bias.size // count)
        width = min(max(SCORES_AT_ONCE // size, 1), count)

        def strip(i: Numeric) -> jax.Array:
            start = jnp.minimum(i * width, count - width).astype(jnp.int32)
            seen = whole.sees(self._strip(start, width))
            if self.side == Side.KEY and width < count:
                seen = _merge_queries(seen)
            return seen.any(axis)

        if width == count:
            return strip(0)
        return lax.fori_loop(1, ceil_div(count, width), lambda i, x: x | strip(i), strip(0))

    def by_sequence(self, mask: Mask) -> jax.Array:
        """In a search among queries: the paged keys that each sequence sees, [sequences, S]."""
        visibility = self.problem.visibility
        T, S = self.problem.sizes.lengths
        whole = _masks.Intersection((_masks.Intersection(()), mask))  # The first is the sequence.
        size = jax.eval_shape(lambda: whole.sees(self._strip(0, 1))).size
        width = min(max(SCORES_AT_ONCE // size, 1), S)

        def add_strip(i: jax.Array, found: jax.Array) -> jax.Array:
            start = jnp.minimum(i * width, S - width).astype(jnp.int32)
            seen = jnp.broadcast_to(whole.sees(self._strip(start, width))[0].any(0), (T, width))
            if not visibility.has_single_queries:
                before = jnp.pad(jnp.cumsum(seen, 0, jnp.int32), ((1, 0), (0, 0)))
                seen = jnp.diff(before[visibility.sorted_boundaries(Side.QUERY, T)[0]], axis=0) > 0
            return lax.dynamic_update_slice_in_dim(found, seen, start, 1)

        nothing = jnp.zeros_like(self.own.extent, bool, shape=(visibility.sequences, S))
        return lax.fori_loop(0, ceil_div(S, width), add_strip, nothing)

    def _strip(self, start: Numeric, width: int) -> ScoreStrip:
        return ScoreStrip(self.scores, self.side, start, width)

    def _sees_itself(self, ranges: _masks.Intersection, segments: list[_masks.Segments]) -> bool:
        """Whether each token that has an id is known to be its own partner."""
        visibility = self.problem.visibility
        is_aligned = isinstance(visibility.query_offset, int) and visibility.query_offset == 0
        return (
            is_aligned
            and all(length is None for length in visibility.lengths)
            and all(x.key_ids is None for x in segments)
            and all(isinstance(x, _masks.Causal | _masks.Window) for x in ranges.parts)
        )

    def _in_segments(
        self, segments: list[_masks.Segments], is_there: jax.Array | None, reach: Range
    ) -> jax.Array:
        """Sorts the other side by ids and place, and finds each token's first partner from `lo`."""
        pairs = [x.as_int32(ranked=False) for x in segments]
        own, other = (
            [ids[side][:, None] for ids in pairs] for side in (self.side, self.side.other)
        )
        if is_there is not None:
            other[0] = jnp.where(is_there, other[0], -1)
        count = self.other.count
        places = jnp.arange(count, dtype=jnp.int32)[None, None]
        table = lax.sort(jnp.broadcast_arrays(*other, places), num_keys=len(other) + 1)

        def entry(at: jax.Array) -> list[jax.Array]:
            return [jnp.take_along_axis(x, at, 2, mode="clip") for x in table]

        def precedes(entries: list[jax.Array]) -> jax.Array:
            is_less = entries[-1] < reach.lo
            for x, wanted in zip(entries[-2::-1], own[::-1], strict=True):
                is_less = (x < wanted) | (x == wanted) & is_less
            return is_less

        at = jnp.zeros((1, 1, self.own.count), jnp.int32)
        for bit in reversed(range((count - 1).bit_length())):
            at += jnp.where(precedes(entry(at + (2**bit - 1))), jnp.int32(2**bit), 0)
        *ids, place = entry(at)
        matches = ((x == wanted) & (x >= 0) for x, wanted in zip(ids, own, strict=True))
        return functools.reduce(operator.and_, matches, (reach.lo <= place) & (place < reach.hi))


def _merge_queries(seen: jax.Array) -> jax.Array:
    """Replaces each group of a strip's queries with one that sees the keys of all.

    To reduce along the queries, XLA on a GPU transposes its operand, and so the whole array that
    a loop cuts the strips from. It does not for a length below 32 that is no power of two.

    The XLA back end's `row_major` would not help the Hopper kernels, whose passes go through
    `jax.export` and so lose the hint. Cutting strips with a gather made calls up to twice as slow.
    """
    group = 24
    B, N, queries, S = seen.shape
    seen = jnp.pad(seen, ((0, 0), (0, 0), (0, -queries % group), (0, 0)))
    groups = seen.reshape(B, N, ceil_div(queries, group), group, S)
    return lax.optimization_barrier(groups.any(3))  # XLA would join this with the next reduction.
