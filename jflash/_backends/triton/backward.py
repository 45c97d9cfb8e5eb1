"""Launches the backward pass's kernels."""

from typing import Any

import jax
import numpy as np

from jflash._backends.base import Device, finish_gradient, gradient_shapes
from jflash._backends.gpu import backward
from jflash._backends.gpu.backward import SCORE, TOTAL, WEIGHTED
from jflash._backends.triton import plan as plans
from jflash._backends.triton import tuning
from jflash._backends.triton.backward_kernel import jflash_backward, jflash_bias, jflash_sweep
from jflash._backends.triton.launch import for_products, launch
from jflash._jax.numbers import round_up
from jflash._problem.problem import Gradients, Problem, Result
from jflash._schedule.walks import Schedule, TileShape

#: Each sum's place among those of `jflash_sweep`.
_PLACES = {TOTAL: 0, "bias": 0, WEIGHTED + "bias": 1, "slopes": 2, WEIGHTED + "slopes": 3}


class Backward(backward.BackwardPass):
    @classmethod
    def run(cls, problem: Problem, result: Result, d_result: Result, device: Device) -> Gradients:
        tensors = {x: for_products(getattr(problem, x), problem) for x in ("query", "key", "value")}
        d_result = d_result._replace(out=for_products(d_result.out, problem))  # For delta too.
        return super().run(problem.with_arrays(tensors), result, d_result, device)

    @property
    def reduces_d_query(self) -> bool:
        return super().reduces_d_query or not self._tuning.adds_dq

    def key_tile(self) -> TileShape:
        return self._tuning.keys.tile(1)

    def along_keys(self, schedule: Schedule, heads: int) -> tuple[Any, Any, Any]:
        B, T, _, N, K, *_ = self.problem.sizes
        dtype = self.dtype if heads == K else np.dtype(np.float32)
        plan, tables = plans.make(self.problem, schedule, 1, (B, heads), self.device, self.idle)
        key, value = (x._replace(heads=heads) for x in (plan.keys, plan.values))
        d_key, d_value = (
            jax.ShapeDtypeStruct((B, x.length, heads, x.size), dtype) for x in (key, value)
        )
        d_query: Any = None
        accumulator = None
        if not self.reduces_d_query:  # It holds whole tiles, so that the atomics need no mask.
            length, size = round_up(T, plan.columns), plan.queries.width
            accumulator = plan.queries._replace(length=length, size=size)
            d_query = jax.ShapeDtypeStruct((B, length, N, size), np.float32)
        d_query, d_key, d_value = launch(
            jflash_backward,
            self._inputs(tables),
            [d_query, d_key, d_value],
            plan,
            self._tuning.keys,
            self.device,
            zeroed=() if d_query is None else (0,),
            accumulator=accumulator,
            key_parts=key,
            value_parts=value,
        )
        if d_query is not None:
            scale = self.problem.scale * self.problem.terms.gain
            d_query = finish_gradient(d_query, gradient_shapes(self.problem)["query"], scale)
        return d_query, d_key, d_value

    def reduction_tile(self, side: int, by_tile: bool) -> TileShape:
        return self._sweep_config(side, by_tile).tile(side)

    def reduction(
        self, side: int, by_tile: bool, schedule: Schedule, items: Any, outputs: dict[str, Any]
    ) -> dict[str, jax.Array]:
        plan, tables = plans.make(
            self.problem, schedule, side, items, self.device, self.idle, by_tile
        )
        how = plan, self._sweep_config(side, by_tile), self.device
        if by_tile:
            return {"bias": launch(jflash_bias, self._inputs(tables), [outputs["bias"]], *how)[0]}
        names = outputs.keys() - {SCORE}
        shape = *items, plan.items.tiles * plan.rows, 4
        shapes = [outputs.get(SCORE), jax.ShapeDtypeStruct(shape, np.float32) if names else None]
        d_query, sums = launch(
            jflash_sweep, self._inputs(tables), shapes, *how, has_sums=bool(names)
        )
        return {SCORE: d_query} | {name: sums[..., _PLACES[name]] for name in names}

    @property
    def _tuning(self) -> tuning.Tuning:
        return tuning.of(self.problem, self.device)

    def _sweep_config(self, side: int, by_tile: bool) -> tuning.Config:
        return self._tuning.bias if by_tile else self._tuning.keys if side else self._tuning.queries

    def _inputs(self, tables: list[Any]) -> list[Any]:
        tensors = self.problem.query, self.problem.key, self.problem.value, self.d_result.out
        peak, log_sum = self.with_few_peaks
        any_peak = (peak != 0).any().astype(np.int32).reshape(1)
        return [*tensors, any_peak, peak, log_sum, self.delta, *tables]
