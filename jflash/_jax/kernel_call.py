"""Makes a kernel work under `jax.vmap`, on sharded arrays, and under any order of derivative.

A kernel is one primitive. Unless it has `DerivativeRules` of its own, its derivatives and their
transposes are kernels again, made by differentiating a function that computes the same in plain
JAX. So they are sharded like the first. None is traced before the program is lowered, since only
then is its device known.
"""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import use_abstract_mesh

from jflash._jax import internals
from jflash._jax.debugging import checked, unchecked
from jflash._jax.fingerprint import fingerprint
from jflash._jax.named import Arrays, NamedKernel, QueryRun
from jflash._jax.numbers import is_symbolic
from jflash._jax.partitioning import lower_partitioned
from jflash._jax.sharding import (
    has_auto_shares,
    mesh_of,
    on_shares,
    repeated_like,
    result_types,
    shares_of,
)
from jflash._jax.symbolic import in_steps
from jflash._jax.target import Target, mesh_in, request_for_devices

#: Makes a kernel's first argument fit a run of its queries, which its axes "t" and "i" now hold.
Cut = Callable[[QueryRun, Any], Any]


class Select(Protocol):
    """Gives the back end, once the program is lowered."""

    def __call__(self, target: Target) -> Hashable: ...

    @property
    def has_x64(self) -> bool:
        """Whether `jax.enable_x64` was on for the call, as it must be when the kernel is traced."""


class DerivativeRules(NamedTuple):
    """What replaces JAX's derivatives of a kernel. Among tangents and cotangents, None means zeros.

    Attributes:
      push_forward: Maps the arguments and their tangents to the results and theirs.
      transpose: For a kernel that is linear in its last argument. Called with the arguments and
        the results' cotangents, it returns that argument's.
      refusal: Makes it an error, with this message, to do anything but transpose the kernel.
      select: Gives the back end of the derivatives that are left to JAX, if not the kernel's own.
    """

    push_forward: Callable[[Any, Any], tuple[Any, Any]] | None = None
    transpose: Callable[..., Any] | None = None
    refusal: str | None = None
    select: Select | None = None


class _Assignment(NamedTuple):
    """The back end that a kernel runs on, and its queries, or None for all."""

    backend: Hashable
    queries: QueryRun | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class _KernelCall:
    """The parameter of the kernels' primitive.

    Attributes:
      kernel: What runs. It takes a `_Assignment` before the arrays.
      differentiable: Computes what `kernel.run` does, and can be differentiated.
      select: Gives the back end.
      label: The kernel's name, and then all else that tells it from others that compute the same.
      can_cut: Whether it runs on some of its queries too.
      whole: The inputs that must have every axis of a `jax.vmap`, as their gradients will.
      rules: Its own derivatives.
      trees: The structures of the arguments and of the results, as those rules take them.
    """

    kernel: NamedKernel
    differentiable: Callable[..., Arrays]
    select: Select
    label: tuple[Any, ...]
    can_cut: bool
    whole: frozenset[int] = frozenset()
    rules: DerivativeRules = dataclasses.field(default_factory=DerivativeRules)
    trees: Any = None

    def __call__(self, *arrays: jax.Array) -> Arrays:
        return _kernel_p.bind(*arrays, call=self, request=request_for_devices())

    def __repr__(self) -> str:
        return self.label[0]

    @property
    def needs_whole(self) -> frozenset[int]:
        return self.whole | {0} | {x for x in self.kernel.outputs if isinstance(x, int)}

    def derived(self, name: str, kernel: NamedKernel, whole: frozenset[int]) -> "_KernelCall":
        """A derivative that JAX makes of `differentiable`."""
        select = self.rules.select or self.select
        return _KernelCall(kernel, kernel.run, select, (name, *self.label), self.can_cut, whole)

    def on(self, backend: Hashable) -> NamedKernel:
        """The kernel as a function of one device's arrays."""

        def run(*arrays: jax.Array) -> Arrays:
            pairs = zip(
                self.kernel.run(_Assignment(backend), *arrays), self.kernel.shapes, strict=True
            )
            return [x.astype(like.dtype) for x, like in pairs]

        def for_queries(queries: QueryRun, *arrays: jax.Array) -> Arrays:
            return self.kernel.run(_Assignment(backend, queries), *arrays)

        return self.kernel._replace(run=run, for_queries=for_queries if self.can_cut else None)


def numbered(arguments: Any) -> Any:
    """`arguments` with each array replaced by its place among them."""
    arrays, structure = jax.tree.flatten(arguments)
    return jax.tree.unflatten(structure, range(len(arrays)))


def call_kernel(
    kernel: Callable[..., Any],
    differentiable: Callable[..., Any],
    select: Select,
    arguments: tuple[Any, ...],
    axes: Any,
    outputs: Any,
    shapes: Any,
    rules: DerivativeRules | None = None,
    cut: Cut | None = None,
) -> Any:
    """`kernel(backend, *arguments)` on each device's share of the arrays.

    Args:
      kernel: Takes any number of batch axes, each of full size or size 1.
      differentiable: Computes the same from the same, and can be differentiated.
      select: Gives the back end, once the program is lowered.
      arguments: Pytrees of arrays that begin with the same batch axes.
      axes: Like `arguments`. It names each array's axes after the batch, as in "t n h".
        `NamedKernel` says which names matter.
      outputs: Like the results. It names their axes, or numbers the arrays whose gradients they
        are. See `numbered`.
      shapes: Like the results. It has their dtypes, and ends in their sizes after the batch.
      rules: Its own derivatives, if it has any.
      cut: Lets devices share its queries, where they cannot share its heads or batch rows.
    """
    arrays, structure = jax.tree.flatten(arguments)
    results = jax.tree.structure(outputs)

    def flat(function: Callable[..., Any]) -> Callable[..., Arrays]:
        def run(assignment: _Assignment, *arrays: jax.Array) -> Arrays:
            first, *rest = jax.tree.unflatten(structure, arrays)
            if cut is not None and assignment.queries is not None:
                first = cut(assignment.queries, first)
            return jax.tree.leaves(function(assignment.backend, first, *rest))

        return run

    def names(tree: Any) -> list[Any]:
        return [tuple(x.split()) if isinstance(x, str) else x for x in jax.tree.leaves(tree)]

    described = NamedKernel(
        flat(kernel), names(axes), names(outputs), _shapes(jax.tree.leaves(shapes))
    )
    label = kernel.__name__, structure
    call = _KernelCall(
        described,
        flat(differentiable),
        select,
        label,
        can_cut=cut is not None,
        rules=rules or DerivativeRules(),
        trees=(structure, results),
    )
    return jax.tree.unflatten(results, call(*arrays))


def _shapes(arrays: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in arrays]


def _batch(_: Any, arrays: Arrays, axes: Sequence[int | None], call: _KernelCall, **__: Any) -> Any:
    """`jax.vmap` adds a batch axis. Folding it into the others must wait until inside a shard."""
    mapped = [(x, axis) for x, axis in zip(arrays, axes, strict=True) if axis is not None]
    if not mapped:
        return call(*arrays), [None] * len(call.kernel.outputs)

    def widen(index: int, x: jax.Array, axis: int | None) -> jax.Array:
        if axis is not None:
            return jnp.moveaxis(x, axis, 0)
        is_whole = index in call.needs_whole or {"t", "s"} & set(call.kernel.inputs[index])
        return repeated_like(x, *mapped[0]) if is_whole else x[None]

    outputs = call(*map(widen, range(len(arrays)), arrays, axes))
    return outputs, [0] * len(outputs)


def _of_some(call: _KernelCall, assignment: _Assignment, arrays: Arrays, places: list[int]) -> Any:
    """`call.differentiable` as a function of the arrays in these places."""

    def partial(*some: jax.Array) -> Arrays:
        given = dict(zip(places, some, strict=True))
        return list(
            call.differentiable(assignment, *(given.get(i, x) for i, x in enumerate(arrays)))
        )

    return partial


def _push_forward(primals: Arrays, tangents: Sequence[Any], call: _KernelCall, **_: Any) -> Any:
    if call.rules.refusal is not None:
        raise TypeError(call.rules.refusal)
    if call.rules.push_forward is not None:
        arguments, results = call.trees
        trees = arguments.unflatten(primals), arguments.unflatten(_none_for_zeros(tangents))
        values, found = map(results.flatten_up_to, call.rules.push_forward(*trees))
        pairs = zip(values, found, strict=True)
        return values, [internals.zero_tangent(x) if dx is None else dx for x, dx in pairs]
    kernel = call.kernel
    count = len(primals)
    places = [i for i, x in enumerate(tangents) if not isinstance(x, internals.Zero)]

    def jvp(assignment: _Assignment, *arrays: jax.Array) -> Arrays:
        # A later vmap may have widened one of a pair alone.
        pairs = map(jnp.broadcast_arrays, [arrays[i] for i in places], arrays[count:])
        start, step = zip(*pairs, strict=True)
        return jax.jvp(_of_some(call, assignment, arrays[:count], places), start, step)[1]

    inputs = kernel.inputs + [kernel.inputs[i] for i in places]
    derivative = call.derived("jvp", kernel._replace(run=jvp, inputs=inputs), call.whole)
    return call(*primals), derivative(*primals, *(tangents[i] for i in places))


def _transpose(cotangents: Sequence[Any], *operands: Any, call: _KernelCall, **_: Any) -> list[Any]:
    kernel = call.kernel
    count = len(operands)
    places = [i for i, x in enumerate(operands) if internals.is_undefined_primal(x)]
    if all(isinstance(x, internals.Zero) for x in cotangents):
        return [None] * count
    known = [_zeros(x.aval) if i in places else x for i, x in enumerate(operands)]

    def vjp(assignment: _Assignment, *arrays: jax.Array) -> Arrays:
        function = _of_some(call, assignment, arrays[:count], places)
        results, pull_back = jax.vjp(function, *(arrays[i] for i in places))
        pairs = zip(arrays[count:], results, strict=True)
        return list(pull_back([jnp.broadcast_to(x, y.shape).astype(y.dtype) for x, y in pairs]))

    found = _by_own_rule(call, known, cotangents, min(places))
    if found is None:
        inputs = kernel.inputs + [kernel.axes(output) for output in kernel.outputs]
        pulled = NamedKernel(vjp, inputs, [*places], _shapes([known[i] for i in places]))
        transposed = call.derived("vjp", pulled, call.needs_whole)
        filled = map(internals.instantiate_zeros, cotangents)
        found = dict(zip(places, transposed(*known, *filled), strict=True))
    return [found[i] if i in places else None for i in range(count)]


def _by_own_rule(
    call: _KernelCall, arrays: Arrays, cotangents: Sequence[Any], first_wanted: int
) -> dict[int, Any] | None:
    """The last argument's cotangents by place. None without a rule, or if more are wanted."""
    if call.rules.transpose is None:
        return None
    arguments, results = call.trees
    last = arguments.children()[-1]
    first = len(arrays) - last.num_leaves
    if first_wanted < first:
        return None
    given = results.unflatten(_none_for_zeros(cotangents))
    found = call.rules.transpose(*arguments.unflatten(arrays), given)
    return dict(enumerate(last.flatten_up_to(found), first))


def _none_for_zeros(tangents: Sequence[Any]) -> list[Any]:
    return [None if isinstance(x, internals.Zero) else x for x in tangents]


def _zeros(like: Any) -> jax.Array:
    with use_abstract_mesh(like.sharding.mesh):  # Without, they would lose an Explicit sharding.
        return internals.zeros_like_aval(like)


def _lower(
    platform: str | None,
    context: internals.LoweringRuleContext,
    *operands: Any,
    call: _KernelCall,
    **_: Any,
) -> Any:
    if call.rules.refusal is not None:
        raise TypeError(call.rules.refusal)
    types: Any = context.avals_in
    mesh = mesh_of(types)
    target = Target.of(context, platform, mesh)
    if mesh.size <= 1 < target.size and not mesh.manual_axes:
        mesh = mesh_in(context, target.size)
    backend = call.select(target)
    kernel = call.on(backend)
    devices = target.available[: target.size]
    # A callback can be neither exported nor made for devices that this process cannot name.
    can_call_back = not target.is_exported and len(devices) == target.size
    with jax.disable_jit(False), jax.enable_x64(call.select.has_x64):
        if any(is_symbolic(*x.shape) for x in types):
            return internals.lower_fun(in_steps(kernel, types, mesh))(context, *operands)
        if has_auto_shares(mesh) and can_call_back:
            differentiable = functools.partial(call.differentiable, _Assignment(backend))
            label = backend, call.label, kernel[1:]
            if name := fingerprint(differentiable, _shapes(types), target.platform, label):
                return lower_partitioned(context, operands, kernel, devices, name)
        run = on_shares(kernel, types, shares_of(kernel, types, mesh))
        return internals.lower_fun(run)(context, *operands)


def _eagerly(*arrays: jax.Array, call: _KernelCall, **_: Any) -> Arrays:
    # A `jax.jit` that finds a NaN runs its function again, without compiling it, and so comes here.
    with jax.disable_jit(False), unchecked():
        results = jax.jit(lambda *arrays: call(*arrays))(*arrays)
    # The later results of a forward pass describe rows, and are -inf for an empty one.
    return [
        checked(x, f"jflash's {call} kernel") if not i or isinstance(output, int) else x
        for i, (x, output) in enumerate(zip(results, call.kernel.outputs, strict=True))
    ]


_kernel_p = internals.Primitive("jflash_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_impl(_eagerly)
_kernel_p.def_abstract_eval(lambda *types, call, **_: result_types(call.kernel, types))
# A program for several platforms gets a branch for each that has a rule of its own.
for _platform in ("cpu", "cuda", "rocm", "tpu", None):
    internals.register_lowering(_kernel_p, functools.partial(_lower, _platform), platform=_platform)
internals.fancy_primitive_batchers[_kernel_p] = _batch
internals.primitive_jvps[_kernel_p] = _push_forward
internals.primitive_transposes[_kernel_p] = _transpose
