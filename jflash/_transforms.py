"""Makes a kernel work under `jax.vmap`, on sharded arrays, and under any order of derivative.

A kernel is one primitive. Its derivatives and their transposes are kernels again, made by
differentiating a twin that computes the same in plain JAX. So they are sharded like the first.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jax.sharding import use_abstract_mesh

from jflash._sharding import Arrays, Kernel, call_sharded, must_wait


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    """Attributes:
    kernel: What runs.
    twin: Computes what `kernel.run` does, and can be differentiated.
    whole: The inputs that must have every axis of a `jax.vmap`, as their gradients will.
    transpose: Replaces the twin's. It maps the inputs and the cotangents to the inputs' own.
    refusal: Why the kernel may only be transposed, and not run.
    """

    kernel: Kernel
    twin: Callable[..., Arrays]
    whole: frozenset[int] = frozenset()
    transpose: Callable[[Arrays, Arrays], Sequence[Any]] | None = None
    refusal: str | None = None

    def __call__(self, *arrays: jax.Array) -> Arrays:
        sharded = functools.partial(call_sharded, self.kernel, only_types=must_wait(arrays))
        with jax.disable_jit(False):
            # A partitioning rule finds its devices only if it stands in a jaxpr before lowering.
            program = jax.make_jaxpr(sharded)(*arrays)
        return _kernel_p.bind(*arrays, call=self, program=program)

    def __repr__(self) -> str:
        return getattr(self.kernel.run, "__name__", "derivative")

    @property
    def needs_whole(self) -> frozenset[int]:
        return self.whole | {0} | {x for x in self.kernel.outputs if isinstance(x, int)}


def numbered(arguments: Any) -> Any:
    """`arguments` with each array replaced by its place among them."""
    arrays, structure = jax.tree.flatten(arguments)
    return jax.tree.unflatten(structure, range(len(arrays)))


def call_kernel(
    kernel: Callable[..., Any],
    twin: Callable[..., Any],
    arguments: tuple[Any, ...],
    axes: Any,
    outputs: Any,
    transpose: Callable[..., Any] | None = None,
    refusal: str | None = None,
) -> Any:
    """`kernel(*arguments)` on each device's share of arrays that begin with the same batch axes.

    Args:
      kernel: Takes any number of batch axes, each of full size or size 1.
      twin: Computes the same, and can be differentiated.
      arguments: Pytrees of arrays.
      axes: Like `arguments`. It names each array's axes after the batch, as in "t n h". `Kernel`
        says which names matter.
      outputs: Like the results. It names their axes, or numbers the arrays whose gradients they
        are. See `numbered`.
      transpose: For a kernel that is linear in its last argument. Called with the arguments and
        the results' cotangents, it returns that argument's.
      refusal: Makes it an error to run the kernel, with this message. It may still be transposed.
    """
    arrays, structure = jax.tree.flatten(arguments)
    results = jax.tree.structure(outputs)

    def flat(function: Callable[..., Any]) -> Callable[..., Arrays]:
        def run(*arrays: jax.Array) -> Arrays:
            return jax.tree.leaves(function(*jax.tree.unflatten(structure, arrays)))

        run.__name__ = getattr(function, "func", function).__name__
        return run

    def flat_transpose(arrays: Arrays, cotangents: Arrays) -> list[Any]:
        assert transpose is not None
        trees = jax.tree.unflatten(structure, arrays)
        last = jax.tree.leaves(transpose(*trees, jax.tree.unflatten(results, cotangents)))
        return [None] * (len(arrays) - len(last)) + last

    def names(tree: Any) -> list[Any]:
        return [tuple(x.split()) if isinstance(x, str) else x for x in jax.tree.leaves(tree)]

    described = Kernel(flat(kernel), names(axes), names(outputs))
    call = _Call(described, flat(twin), frozenset(), transpose and flat_transpose, refusal)
    return jax.tree.unflatten(results, call(*arrays))


def _batch(_: Any, arrays: Arrays, axes: Sequence[int | None], call: _Call, **__: Any) -> Any:
    """`jax.vmap` adds a batch axis. Folding it into the others must wait until inside a shard."""
    sizes = [x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None]
    if not sizes:
        return call(*arrays), [None] * len(call.kernel.outputs)

    def widen(index: int, x: jax.Array, axis: int | None) -> jax.Array:
        if axis is not None:
            return jnp.moveaxis(x, axis, 0)
        is_whole = index in call.needs_whole or {"t", "s"} & set(call.kernel.inputs[index])
        return jnp.broadcast_to(x, (sizes[0] if is_whole else 1, *x.shape))

    outputs = call(*map(widen, range(len(arrays)), arrays, axes))
    return outputs, [0] * len(outputs)


def _of_some(twin: Callable[..., Arrays], arrays: Arrays, places: list[int]) -> Any:
    """`twin` as a function of the arrays in these places."""

    def partial(*some: jax.Array) -> Arrays:
        given = dict(zip(places, some, strict=True))
        return list(twin(*(given.get(i, x) for i, x in enumerate(arrays))))

    return partial


def _push_forward(primals: Arrays, tangents: Sequence[Any], call: _Call, program: Any) -> Any:
    kernel, count = call.kernel, len(primals)
    places = [i for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)]

    @jax.jit
    def jvp(*arrays: jax.Array) -> Arrays:
        # A later vmap may have widened one of a pair alone.
        pairs = map(jnp.broadcast_arrays, [arrays[i] for i in places], arrays[count:])
        start, step = zip(*pairs, strict=True)
        return jax.jvp(_of_some(call.twin, arrays[:count], places), start, step)[1]

    inputs = kernel.inputs + [kernel.inputs[i] for i in places]
    derivative = _Call(Kernel(jvp, inputs, kernel.outputs), jvp, call.whole, refusal=call.refusal)
    results = _kernel_p.bind(*primals, call=call, program=program)
    return results, derivative(*primals, *(tangents[i] for i in places))


def _transpose(cotangents: Sequence[Any], *operands: Any, call: _Call, **_: Any) -> list[Any]:
    kernel, count = call.kernel, len(operands)
    places = [i for i, x in enumerate(operands) if ad.is_undefined_primal(x)]
    if all(isinstance(x, ad.Zero) for x in cotangents):
        return [None] * count
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    known = [_zeros(x.aval) if i in places else x for i, x in enumerate(operands)]

    @jax.jit  # A partitioning rule takes no function that holds constants.
    def vjp(*arrays: jax.Array) -> Arrays:
        function = _of_some(call.twin, arrays[:count], places)
        results, pull_back = jax.vjp(function, *(arrays[i] for i in places))
        pairs = zip(arrays[count:], results, strict=True)
        return list(pull_back([jnp.broadcast_to(x, like.shape) for x, like in pairs]))

    found: Any
    if call.transpose is not None:
        found = dict(enumerate(call.transpose(known, cotangents)))
    else:
        inputs = kernel.inputs + [kernel.axes(output) for output in kernel.outputs]
        transposed = _Call(Kernel(vjp, inputs, [*places]), vjp, call.needs_whole)
        found = dict(zip(places, transposed(*known, *cotangents), strict=True))
    return [found[i] if i in places else None for i in range(count)]


def _zeros(like: Any) -> jax.Array:
    with use_abstract_mesh(like.sharding.mesh):  # Without, they would lose an Explicit sharding.
        return ad.zeros_like_aval(like)


def _evaluate(*arrays: jax.Array, call: _Call, program: Any) -> Arrays:
    if call.refusal is not None:
        raise TypeError(call.refusal)
    if must_wait(arrays):
        return call_sharded(call.kernel, *arrays)
    return core.jaxpr_as_fun(program)(*arrays)


def _eagerly(*arrays: jax.Array, **parameters: Any) -> Arrays:
    with jax.disable_jit(False):  # A partitioning rule cannot run outside `jax.jit`.
        return jax.jit(functools.partial(_kernel_p.bind, **parameters))(*arrays)


class _KernelPrimitive(core.Primitive):
    def is_high(self, *_: Any, **__: Any) -> bool:
        """JAX need not expand a program's high-level primitives early. Its lowering does that."""
        return False


_kernel_p = _KernelPrimitive("jflash_kernel")
_kernel_p.multiple_results = True
_kernel_p.def_impl(_eagerly)
_kernel_p.def_abstract_eval(lambda *_, call, program: program.out_avals)
mlir.register_lowering(_kernel_p, mlir.lower_fun(_evaluate))
batching.fancy_primitive_batchers[_kernel_p] = _batch
ad.primitive_jvps[_kernel_p] = _push_forward
ad.primitive_transposes[_kernel_p] = _transpose
