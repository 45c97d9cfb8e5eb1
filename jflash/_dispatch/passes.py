"""Binds the forward and the backward pass, each as one kernel."""

import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jflash._backends.base import Backend, Pass, gradient_shapes, result_shapes
from jflash._backends.xla import Xla
from jflash._dispatch import per_device, query_runs
from jflash._dispatch.choose import TRAINING, Deferred, Request, backends_for_derivative
from jflash._dispatch.evaluation import with_tables
from jflash._dispatch.residuals import keep, restore
from jflash._jax.kernel_call import DerivativeRules, call_kernel, numbered
from jflash._problem.problem import Gradients, Problem, Result


@dataclasses.dataclass(frozen=True)
class Passes:
    """The passes of one call, for any batch axes and sharding. XLA makes their derivatives.

    Attributes:
      choice: Its request is that for a forward pass alone.
    """

    choice: Deferred

    def prepared(self, problem: Problem) -> Problem:
        """With the work done that all passes share."""
        return with_tables(problem)

    def forward(self, problem: Problem) -> Result:
        select = self._for_training() if problem.is_for_backward else self.choice
        shapes = result_shapes(problem)
        rules = self.forward_rules(problem)
        return _call(per_device.forward, select, (problem,), shapes.axes(), shapes, rules)

    def forward_to_keep(self, problem: Problem) -> Result:
        """All that the backward pass needs."""
        return keep(self.forward(dataclasses.replace(problem, is_for_backward=True)))

    def backward(self, problem: Problem, kept: Result, d_result: Result) -> Gradients:
        outputs = numbered(problem).arrays(), gradient_shapes(problem)
        arguments = problem, kept, d_result
        return _call(backward, self._for_training(), arguments, *outputs, self.backward_rules())

    def pull_back(
        self, problem: Problem, kept: Result, tangents: Gradients, d_result: Result
    ) -> Gradients:
        """`backward`, as the transpose of a function of these tangents. None stands for zeros."""
        problem = wanting(problem, tangents)
        return narrowed(self.backward(problem, kept, filled(d_result, kept)), tangents)

    def forward_rules(self, problem: Problem) -> DerivativeRules:
        return DerivativeRules(select=self.select(Pass.HIGHER))

    def backward_rules(self) -> DerivativeRules:
        return DerivativeRules(select=self.select(Pass.HIGHER))

    def select(self, which: Pass, names: Iterable[str] = ()) -> Deferred:
        """The choice of a `Pairing`, for a derivative by the arrays of these names."""
        request = self._request._replace(passes=(which,))
        wanted = _of_terms(request.problem, names)
        request = request._replace(problem=dataclasses.replace(request.problem, wanted=wanted))
        return dataclasses.replace(self.choice, decide=backends_for_derivative, request=request)

    def _for_training(self) -> Deferred:
        return dataclasses.replace(self.choice, request=self._request._replace(passes=TRAINING))

    @property
    def _request(self) -> Request:
        assert isinstance(self.choice.request, Request)
        return self.choice.request


def backward(backend: Backend, problem: Problem, kept: Result, d_result: Result) -> Gradients:
    return per_device.backward(backend, problem, restore(kept), d_result)


def _call(
    kernel: Callable[..., Any],
    select: Deferred,
    arguments: tuple[Problem, *tuple[Result, ...]],
    outputs: Any,
    shapes: Any,
    rules: DerivativeRules,
) -> Any:
    axes = tuple(x.axes() for x in arguments)
    cut = query_runs.cut_of(arguments[0])
    return call_kernel(kernel, on_xla(kernel), select, arguments, axes, outputs, shapes, rules, cut)


def on_xla(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """`kernel` on the XLA back end, whichever it is given. Higher derivatives come from that."""

    def differentiable(backend: Backend, *arguments: Any) -> Any:
        return kernel(Xla(backend.device, is_differentiable=True), *arguments)

    return differentiable


def axes_of(problem: Problem, tangents: Gradients) -> Gradients:
    """The names of their axes, which are those of their arrays."""
    every = problem.axes().every_array()
    return {name: every[name] for name in tangents}


def wanting(problem: Problem, tangents: Gradients) -> Problem:
    """The problem of a backward pass that makes the cotangents of these."""
    wanted = _of_terms(problem, tangents)
    problem = dataclasses.replace(problem, is_for_backward=False, wanted=wanted)
    return problem.with_arrays(alike(problem, tangents)[0])


def alike(problem: Problem, tangents: Gradients) -> tuple[Gradients, Gradients]:
    """Some arrays and their tangents in the same shapes: a vmap may have widened one alone."""
    arrays = problem.every_array()
    pairs = {name: jnp.broadcast_arrays(arrays[name], x) for name, x in tangents.items()}
    return {name: x for name, (x, _) in pairs.items()}, {name: x for name, (_, x) in pairs.items()}


def narrowed(gradients: Gradients, tangents: Gradients) -> Gradients:
    """The cotangents of these, from gradients in the shapes that `alike` gives."""
    own = {name: gradients[name] for name in tangents}

    def widened(tangents: Gradients) -> Gradients:
        return {name: jnp.broadcast_arrays(own[name], x)[1] for name, x in tangents.items()}

    return jax.vjp(widened, tangents)[1](own)[0]


def filled(x: Result, like: Result) -> Result:
    """Its output and lse, with zeros for None."""
    pairs = zip(x[:2], like[:2], strict=True)
    return Result(*(jnp.zeros_like(other) if own is None else own for own, other in pairs))


def _of_terms(problem: Problem, names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(problem.terms.arrays().keys() & set(names)))
