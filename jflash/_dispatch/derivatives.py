"""The kernels for tangents and second derivatives, and the rules that lead JAX to them.

With J for the Jacobian of (output, lse) by the arrays, and H(c) for the Hessian of their product
with a cotangent c:

    Kernel      It makes          Its transpose
    tangent     J u               backward
    backward    J.T c             tangent
    curvature   H(c) u + J.T c'   for u: tangent, then curvature with H.T. For c': tangent
    second      J'[u] v           curvature with H.T

Usually H.T is H. For the rest, there is `Problem.is_transposed`.

Each is a function of the arrays. Some also take the results that those give, or their tangents, so
that they need not make them again. A rule ignores their derivatives, or takes them as given.
"""

import dataclasses
from typing import Any

import jax

from jflash._backends.base import Pass, gradient_shapes, result_shapes
from jflash._dispatch import derivative_shares as shares
from jflash._dispatch.passes import Passes, axes_of, filled, narrowed, on_xla, wanting
from jflash._dispatch.query_runs import cut_of
from jflash._dispatch.residuals import keep, restore, restore_tangent
from jflash._jax.either import either
from jflash._jax.kernel_call import DerivativeRules, call_kernel, numbered
from jflash._problem.normaliser import Normaliser
from jflash._problem.problem import Direction, Gradients, Problem, Result
from jflash._problem.terms import is_captured

_ZEROS = Result(None, None)


@dataclasses.dataclass(frozen=True)
class DifferentiatedPasses(Passes):
    """Passes whose results are those of whole rows, as the kernels for derivatives need them."""

    def forward_rules(self, problem: Problem) -> DerivativeRules:
        rules = super().forward_rules(problem)
        if problem.kv.is_paged or problem.is_quantised or problem.kv.is_latent:
            return rules
        return rules._replace(push_forward=self._push_forward)

    def backward_rules(self) -> DerivativeRules:
        rules = super().backward_rules()
        return rules._replace(push_forward=self._push_backward, transpose=self._transpose_backward)

    def tangent(
        self, problem: Problem, kept: Result | None, tangents: Gradients
    ) -> tuple[Result, Result]:
        """The forward pass's results, and J u. A transpose needs `kept`, or makes it."""
        shapes = result_shapes(problem)
        shapes_of_both = shapes, Result(*shapes[:2])
        return call_kernel(
            shares.tangent,
            on_xla(shares.differentiable_tangent),
            self.select(Pass.TANGENT, tangents),
            (problem, kept, tangents),
            (problem.axes(), kept and kept.axes(), axes_of(problem, tangents)),
            tuple(x.axes() for x in shapes_of_both),
            shapes_of_both,
            DerivativeRules(
                self._push_tangent, self._transpose_tangent, select=self.select(Pass.HIGHER)
            ),
            cut_of(problem),
        )

    def curvature(
        self, problem: Problem, kept: Result, d_result: Result, direction: Direction
    ) -> Gradients:
        """The tangent of `backward`."""
        arrays, *results = direction
        of_direction = Direction(axes_of(problem, arrays), *(x.axes() for x in results))
        return call_kernel(
            shares.curvature,
            on_xla(shares.differentiable_curvature),
            self.select(Pass.CURVATURE, [*arrays, *problem.wanted]),
            (problem, kept, d_result, direction),
            (problem.axes(), kept.axes(), d_result.axes(), of_direction),
            numbered(problem).arrays(),
            gradient_shapes(problem),
            DerivativeRules(transpose=self._transpose_curvature, select=self.select(Pass.HIGHER)),
            cut_of(problem),
        )

    def second(
        self, problem: Problem, kept: Result, first: Direction, tangents: Gradients
    ) -> Result:
        """The tangent of `first.result` while `first.arrays` stay. As a rule it is transposed."""
        of_first = Direction(axes_of(problem, first.arrays), first.result.axes(), _ZEROS)
        kernel = on_xla(shares.second)
        return call_kernel(
            kernel,
            kernel,
            self.select(Pass.HIGHER),
            (problem, kept, first, tangents),
            (problem.axes(), kept.axes(), of_first, axes_of(problem, tangents)),
            first.result.axes(),
            first.result,
            DerivativeRules(transpose=self._transpose_second),
            cut_of(problem),
        )

    # The rules. Each takes and returns what `DerivativeRules` says.

    def _push_forward(self, arguments: Any, tangents: Any) -> tuple[Result, Result]:
        (problem,) = arguments
        if not (moving := tangents[0].every_array()):
            result = self.forward(problem)
            return result, _as_tangent_of(result, _ZEROS)
        kept = self.forward_to_keep(problem)
        together, found = self.tangent(problem, kept, moving)
        apart = shares.trimmed(restore(kept), problem)
        return either(apart, together), _as_tangent_of(together, found)

    def _push_tangent(self, arguments: Any, tangents: Any) -> tuple[Any, Any]:
        """One run gives the tangent, and what a backward pass needs."""
        problem, _, first = arguments
        moving = tangents[0].every_array()
        turning = {name: x for name, x in tangents[2].items() if x is not None}
        for_backward = dataclasses.replace(problem, is_for_backward=True)
        together, found = self.tangent(for_backward, None, first)
        kept = keep(either(self.forward(for_backward), together))
        plain = dataclasses.replace(problem, is_for_backward=False)
        of_result, parts = _ZEROS, []
        if moving:
            of_result = self.tangent(plain, kept, moving)[1]
            parts.append(self.second(plain, kept, Direction(first, found, _ZEROS), moving))
        if turning:
            parts.append(self.tangent(plain, kept, turning)[1])
        of_found = jax.tree.map(lambda *x: sum(x[1:], x[0]), *parts) if parts else _ZEROS
        result = shares.trimmed(restore(kept), problem)
        return (result, found), (_as_tangent_of(result, of_result), of_found)

    def _push_backward(self, arguments: Any, tangents: Any) -> tuple[Gradients, Gradients]:
        problem, kept, d_result = arguments
        marked, of_kept, of_d_result = tangents
        gradients = self.backward(*arguments)
        if moving := marked.every_array():
            of_result = restore_tangent(filled(of_kept, kept))
            direction = Direction(moving, of_result, of_d_result)
            return gradients, self.curvature(problem, kept, d_result, direction)
        if not jax.tree.leaves(of_d_result):
            return gradients, dict.fromkeys(gradients)
        return gradients, self.backward(problem, kept, filled(of_d_result, kept))

    def _transpose_tangent(
        self, problem: Problem, kept: Result | None, tangents: Gradients, cotangents: Any
    ) -> Gradients:
        kept = kept or self.forward_to_keep(problem)
        return self.pull_back(problem, kept, tangents, cotangents[1])

    def _transpose_backward(
        self, problem: Problem, kept: Result, _: Result, cotangents: Gradients
    ) -> Result:
        given = {name: x for name, x in cotangents.items() if x is not None}
        return self.tangent(problem, kept, given)[1]

    def _transpose_curvature(
        self,
        problem: Problem,
        kept: Result,
        d_result: Result,
        direction: Direction,
        cotangents: Gradients,
    ) -> Direction:
        """All of H goes to `direction.arrays`, with the part that came through their results."""
        given = {name: x for name, x in cotangents.items() if x is not None}
        moved = self.tangent(dataclasses.replace(problem, is_transposed=False), kept, given)[1]
        first = Direction(given, moved, _ZEROS)
        found = self._transpose_second(problem, kept, first, direction.arrays, d_result)
        pairs = zip(moved[:2], direction.d_result[:2], strict=True)
        return Direction(found, _ZEROS, Result(*(None if own is None else x for x, own in pairs)))

    def _transpose_second(
        self, problem: Problem, kept: Result, first: Direction, tangents: Gradients, c: Result
    ) -> Gradients:
        if not _is_symmetric(problem, [*first.arrays, *tangents]):
            problem = dataclasses.replace(problem, is_transposed=not problem.is_transposed)
        found = self.curvature(wanting(problem, tangents), kept, filled(c, kept), first)
        return narrowed(found, tangents)


def _as_tangent_of(result: Result, found: Result) -> Result:
    """The other fields only undo roundings, and the tangents are those of the exact values."""
    return Result(found.out, found.lse, None, result.normaliser and Normaliser(None, None))


def _is_symmetric(problem: Problem, names: list[str]) -> bool:
    """Whether H surely is. A `score_mod`'s own rules need not be any function's derivatives."""
    function = problem.terms.score_mod
    return not (function and function.may_have_rules and any(map(is_captured, names)))
