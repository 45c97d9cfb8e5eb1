"""Launches the kernel for the tangent of the backward pass."""

from collections.abc import Sequence

import jax

from jflash._backends.gpu.curvature import CurvaturePass
from jflash._backends.hopper import alternating, derivative_tuning
from jflash._backends.hopper.curvature_kernel import TENSORS, CurvatureKernel
from jflash._backends.hopper.derivative_tuning import DerivativeConfig, Holding
from jflash._backends.hopper.offsets import in_base_2
from jflash._backends.hopper.walking import WalkInputs, WalkShared
from jflash._backends.mosaic.launch import Role, launch
from jflash._backends.mosaic.masking import MaskTests
from jflash._backends.mosaic.tensor import GlobalTensor
from jflash._backends.mosaic.terms import TermOperands
from jflash._backends.mosaic.tile import Ref
from jflash._backends.mosaic.tile_scheduler import TileScheduler
from jflash._jax.numbers import round_up
from jflash._schedule.walks import Schedule, TileShape
from jflash._sizes import Side

#: Five values for each query, and the scale.
_TABLES = 6


class HopperCurvature(CurvaturePass):
    def tile(self, side: Side) -> TileShape:
        return self._config(side).tile(side)

    def launch(
        self,
        side: Side,
        schedule: Schedule,
        heads: int,
        delta_tangent: jax.Array,
        row_sums: jax.Array | None,
        shapes: Sequence[Ref],
    ) -> tuple[jax.Array, jax.Array]:
        problem, tile, config = self.problem, schedule.tile, self._config(side)
        peak, log_sum = in_base_2(self.normaliser, problem)
        per_query = {
            "peak": peak,
            "minus log_sum": -log_sum,
            "delta": self.delta,
            "minus lse tangent": -self.lse_tangent,
            "delta tangent": delta_tangent,
        }
        length = round_up(problem.sizes.T, tile.queries)
        per_query = {name: x[..., :length] for name, x in per_query.items()}
        terms = TermOperands.of(problem, tile, side, per_query=per_query)
        rows, columns = (
            tuple(
                GlobalTensor.of(x, self.idle[each], tile[each]) for x in self._named(each).values()
            )
            for each in (side, side.other)
        )
        scheduler = TileScheduler.of(schedule, problem.sizes.B, heads, self.device.cores)
        tables = scheduler.tables(problem, schedule)
        names = tuple(self._named(side)), tuple(self._named(side.other))

        def roles(
            inputs: tuple[WalkInputs, Ref | None],
            outputs: Sequence[Ref],
            shared: tuple[WalkShared, Ref | None],
            counter: Ref | None,
        ) -> list[Role]:
            common = scheduler, counter, inputs[0], shared[0], config, *names, shared[1]
            return CurvatureKernel(*common, self.moves_weights, inputs[1], outputs).roles()

        (first, second), _ = launch(
            "jflash_curvature",
            roles,
            (WalkInputs(rows, columns, MaskTests.of(schedule), terms, tables), row_sums),
            shapes,
            alternating.shared_memory(config, rows, columns, terms),
            updated=scheduler.new_counter(),
            warpgroups=3,
            blocks=scheduler.blocks,
        )
        return first, second

    def _named(self, side: Side) -> dict[str, jax.Array]:
        (first, second), (first_tangent, second_tangent) = self.tensors(side)
        pairs = zip(TENSORS, (first, first_tangent, second, second_tangent), strict=True)
        return {name: x for name, x in pairs if x is not None}

    def _config(self, side: Side) -> DerivativeConfig:
        rows, columns = ([x.shape[3] for x in self._named(s).values()] for s in (side, side.other))
        return derivative_tuning.curvature(self.problem, Holding(side, rows, columns, _TABLES))
