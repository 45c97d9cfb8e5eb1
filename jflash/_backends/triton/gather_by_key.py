"""Launches the kernels in which a strip of keys gathers its queries, and adds up their parts.

A list that gathers a block of 64 keys and values loads 32 KiB for the 16 rows of its heads, which
the L2 cache cannot deliver fast enough. Those rows themselves are 4 KiB, and so is their part of
the output. So where many lists name each block, the queries travel and the keys stay.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import triton
from jax import lax

from jflash._backends import gathered
from jflash._backends.base import Device, finish_gradient, gradient_shapes, sink_gradient
from jflash._backends.gpu.backend import shapes_of
from jflash._backends.triton import gather_tuning, tuning
from jflash._backends.triton.gather_by_key_kernels import (
    ByKeyPlan,
    Pairs,
    jflash_by_key,
    jflash_by_key_dkv,
)
from jflash._backends.triton.gather_parts import (
    PartsPlan,
    jflash_add_parts,
    jflash_merge_parts,
    stored_size,
)
from jflash._backends.triton.gather_tile import Arithmetic, row_numbers, scales_of_rows
from jflash._backends.triton.launch import call, for_products
from jflash._jax.numbers import ceil_div
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Gradients, Problem, Result
from jflash._schedule.gather import NONE, QueryRound, Selection, in_rounds
from jflash._sizes import Side

#: Spans are sorted into this many ranks, which fit a byte.
_RANKS = 256


def forward(problem: Problem, device: Device) -> Result:
    B, T, _, N, _, _, Hv = problem.sizes
    launcher = _Launcher(gathered.selection_of(problem), device)
    config = gather_tuning.by_key(problem, device).forward
    inputs = _inputs(problem, np.nan)
    factors = jnp.broadcast_to(jnp.asarray(problem.logit_factor, jnp.float32), (B, 1, 1))
    if (sinks := problem.terms.sinks) is not None:
        sinks = jnp.broadcast_to(sinks.astype(jnp.float32), (B, N))
    # delta needs the output to twice its own precision.
    is_fine = problem.query.dtype == jnp.float16 and problem.wants_out_correction
    is_tf32 = tuning.products(problem) == "tf32"

    def step(at: QueryRound, result: Result) -> Result:
        pairs, is_used = launcher.pairs(at)
        shape = launcher.parts(at, Hv, is_fine)
        parts, beside = launcher.launch(
            jflash_by_key,
            pairs,
            [*inputs, *pairs, None, None],
            [shape, jax.ShapeDtypeStruct((*shape.shape[:-1], 4), jnp.float32)],
            at,
            config,
            makes_dq=False,
            sums_rounded=problem.wants_out_correction or is_tf32,
        )
        whole = result.out, result.out_correction
        of_rows = jax.ShapeDtypeStruct((B, at.size, N), jnp.float32)
        out, correction, peak, log_sum, largest = launcher.add_up(
            jflash_merge_parts,
            whole,
            [parts, beside, is_used, factors, sinks, pairs.start],
            [of_rows, of_rows, of_rows if problem.wants_max_logits else None],
            has_sinks=sinks is not None,
            has_correction=problem.wants_out_correction,
            has_max_logits=problem.wants_max_logits,
            is_tf32=is_tf32,
        )
        normaliser = Normaliser(peak.mT, log_sum.mT)
        own = (
            normaliser.lse(problem.logit_factor),
            normaliser if problem.wants_normaliser else None,
            largest.mT if problem.wants_max_logits else None,
        )
        so_far = result.lse, result.normaliser, result.max_logits
        lse, *rest = jax.tree.map(lambda x, new: at.put(x, new, 2), so_far, own)
        return Result(out, lse, correction if problem.wants_out_correction else None, *rest)

    return in_rounds(T, launcher.most_queries(Hv, is_fine), step, gathered.no_result(problem))


def backward(problem: Problem, result: Result, d_result: Result, device: Device) -> Gradients:
    _, T, _, _, _, H, _ = problem.sizes
    launcher = _Launcher(gathered.selection_of(problem), device)
    configs = gather_tuning.by_key(problem, device)
    inputs = _inputs(problem, 0)
    d_result = d_result._replace(out=for_products(d_result.out, problem))
    numbers, delta = row_numbers(problem, result, d_result)

    def step(at: QueryRound, sums: list[jax.Array]) -> list[jax.Array]:
        d_query, *of_keys = sums
        pairs, is_used = launcher.pairs(at)
        by_list = at.cut(numbers, 2).reshape(3, -1, launcher.selection.group)
        operands = [*inputs, *pairs, d_result.out, by_list[:, pairs.order // launcher.strips]]
        of_keys = launcher.launch(
            jflash_by_key_dkv, pairs, [*of_keys, *operands], shapes_of(of_keys), at, configs.d_keys
        )
        shape = launcher.parts(at, H, is_fine=False)
        parts, units = launcher.launch(
            jflash_by_key,
            pairs,
            operands,
            [shape, jax.ShapeDtypeStruct(shape.shape[:-1], jnp.float32)],
            at,
            configs.d_query,
            makes_dq=True,
            sums_rounded=False,
        )
        added = [parts, units, is_used, scales_of_rows(problem), pairs.start]
        return [*launcher.add_up(jflash_add_parts, [d_query], added, []), *of_keys]

    shapes = gradient_shapes(problem)
    zeros = [
        gathered.unwritten(shapes["query"], problem),
        *(jnp.zeros_like(x, jnp.float32) for x in (problem.key, problem.value)),
    ]
    d_query, d_key, d_value = in_rounds(T, launcher.most_queries(H, False), step, zeros)
    return sink_gradient(problem, result, delta) | {
        "query": d_query,
        "key": finish_gradient(d_key, shapes["key"], problem.scale),
        "value": finish_gradient(d_value, shapes["value"], 1),
    }


class _Launcher(NamedTuple):
    """What the rounds of one pass share."""

    selection: Selection
    device: Device

    @property
    def width(self) -> int:
        """The keys in a strip."""
        return min(self.selection.block, gathered.WIDEST_STRIP)

    @property
    def strips(self) -> int:
        """In a list."""
        return self.selection.count * ceil_div(self.selection.block, self.width)

    def span(self, at: QueryRound, side: Side) -> int:
        return gather_tuning.pairs_a_block(self.selection, at.size, side, self.device)

    def launch(
        self,
        kernel: triton.JITFunction,
        pairs: Pairs,
        inputs: Sequence[jax.Array | None],
        outputs: Sequence[jax.ShapeDtypeStruct],
        at: QueryRound,
        config: tuning.TritonConfig,
        **constants: Any,
    ) -> list[jax.Array]:
        selection = self.selection
        sizes = selection.problem.sizes
        side = Side.KEY if kernel is jflash_by_key_dkv else Side.QUERY
        tile = config.tile(side)
        plan = ByKeyPlan(
            sizes,
            Arithmetic.of(selection.problem, side),
            at.size,
            selection.group,
            self.strips,
            self.width,
            0 if all(x.is_range for x in selection.others) else ceil_div(self.width, 32),
            (tuning.width(sizes.H), tuning.width(sizes.Hv)),
            tile.queries,
            tile.keys,
            self.span(at, side),
        )
        spans = self.spans(pairs, at, plan.span)
        programs, in_place = len(spans), 0
        if side is Side.KEY:
            programs *= ceil_div(self.width, tile.keys)
            in_place = len(outputs)
        return call(
            kernel,
            [*inputs, spans],
            outputs,
            programs,
            config,
            self.device,
            in_place=in_place,
            plan=plan,
            **constants,
        )

    def add_up(
        self,
        kernel: triton.JITFunction,
        targets: Sequence[jax.Array | None],
        inputs: Sequence[Any],
        outputs: Sequence[jax.ShapeDtypeStruct | None],
        **constants: Any,
    ) -> list[jax.Array]:
        """The first input is a round's parts. Their sums go into the `targets`, in place."""
        sizes = self.selection.problem.sizes
        B, queries, _, strips, group, _ = inputs[0].shape
        size = shapes_of(targets)[0].shape[-1]
        at_once, config = gather_tuning.parts(strips, size)
        return call(
            kernel,
            [*targets, *inputs],
            [*shapes_of(targets), *outputs],
            ceil_div(B * queries * sizes.N, config.rows),
            config,
            self.device,
            in_place=len(targets),
            plan=PartsPlan(
                sizes, queries, group, strips, size, config.rows, at_once, config.columns
            ),
            **constants,
        )

    def parts(self, at: QueryRound, size: int, is_fine: bool) -> jax.ShapeDtypeStruct:
        """Room for [B, queries, lists, strips, group] parts, laid out by `gather_parts`."""
        selection = self.selection
        problem = selection.problem
        shape = problem.sizes.B, at.size, selection.lists, self.strips, selection.group
        is_float = is_fine or problem.query.dtype.itemsize > 2
        dtype = jnp.float32 if is_float else jnp.int16
        return jax.ShapeDtypeStruct((*shape, stored_size(size)), dtype)

    def most_queries(self, size: int, is_fine: bool) -> int:
        """In a round."""
        problem = self.selection.problem
        parts = self.parts(QueryRound(0, 1, 0), size, is_fine)
        room = tuning.room_for_scores(problem) * problem.query.dtype.itemsize
        return room // (parts.size * parts.dtype.itemsize)

    def pairs(self, at: QueryRound) -> tuple[Pairs, jax.Array]:
        """A round's, and which of them show a key, as int8 [B, queries, lists, strips]."""
        selection = self.selection
        B, _, S, _, K, _, _ = selection.problem.sizes
        strips = selection.strips(at, self.width)
        is_used = strips.show_any()
        batch = lax.broadcasted_iota(jnp.int32, is_used.shape, 0)
        rows = (batch * S + strips.first) * K + selection.key_heads()

        # Smaller numbers sort sooner, so these count steps of keys. No two strips of a sequence
        # start in the same step. Those of two sequences may, but their queries keep them apart.
        step = math.gcd(selection.block, self.width)
        steps = ceil_div(S, step)
        places = (batch * steps + strips.first // step) * K + selection.key_heads()
        order = _ascending(jnp.where(is_used, places, B * steps * K).ravel(), B * steps * K)
        labels = jnp.where(is_used, rows, NONE).ravel()[order]
        longest = max(self.span(at, side) for side in Side)
        labels = jnp.pad(labels, (0, -labels.size % longest), constant_values=NONE)
        bounds = (strips.lo | (strips.hi - strips.lo) << 16).ravel()[order]
        start = jnp.full(1, at.start, jnp.int32)
        return Pairs(labels, order, bounds, strips.words(), start), is_used.astype(jnp.int8)

    def spans(self, pairs: Pairs, at: QueryRound, length: int) -> jax.Array:
        """The spans of so many pairs, in the order in which blocks take them.

        That goes by the key/value head and the query of a span's middle pair. So the blocks that
        run together gather the same few queries, which stay in the L2 cache.
        """
        B, _, _, _, K, _, _ = self.selection.problem.sizes
        lists, count = self.selection.lists, pairs.order.size
        middles = jnp.minimum(jnp.arange(0, count, length, jnp.int32) + length // 2, count - 1)
        owners = pairs.order[middles] // self.strips
        batch, query, own = jnp.unravel_index(owners, (B, at.size, lists))
        place = (batch * K + own // (lists // K)) * at.size + query
        return _ascending(place // ceil_div(B * K * at.size, _RANKS), _RANKS - 1)


def _ascending(numbers: jax.Array, most: int) -> jax.Array:
    """The stable order of numbers from 0 to `most`. A GPU's sort makes a pass for each byte."""
    keys = numbers.astype(np.min_scalar_type(most))
    return lax.sort_key_val(keys, jnp.arange(keys.size, dtype=jnp.int32))[1]


def _inputs(problem: Problem, fault: float) -> list[jax.Array]:
    """Q, K, V and the scales.

    A strip may hold idle keys, and any number in those. So a token that is not finite gets a value
    of zeros, and `fault` as its key. NaN there reaches just the queries that see it. In the
    backward pass, their lse does the same.
    """
    query, key, value = (
        for_products(x, problem) for x in (problem.query, problem.key, problem.value)
    )
    # An exact product splits float32 into parts of bfloat16, whose range is a little smaller.
    most = min(float(jnp.finfo(dtype).max) for dtype in (key.dtype, jnp.bfloat16))
    is_sound = ((abs(key) <= most).all(3) & (abs(value) <= most).all(3))[..., None]
    key = jnp.where(is_sound, key, fault)
    return [query, key, jnp.where(is_sound, value, 0), scales_of_rows(problem)]
