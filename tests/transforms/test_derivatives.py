"""Tangents and second derivatives under JAX's other transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from tests.support import slow_back_end
from tests.support.cases import CAUSAL, lengths
from tests.support.derivatives import oracle, ways
from tests.support.derivatives.oracle import TENSORS, assert_accurate, check, sample
from tests.support.embedded import derivatives
from tests.support.embedded.programs import PROGRAMS, stack
from tests.support.meshes import BY_BATCH_AND_HEAD, collectives, mesh_of
from tests.support.oracle import draw
from tests.support.with_reference import normal

SHAPE = dict(B=2, T=40, S=50, K=1, H=16)
OPTIONS = CAUSAL | lengths((40, 25), (50, 20)) | {"sinks": normal(2)}
EVERY_WAY = pytest.mark.parametrize("way", ways.WAYS.values())


def function_of(given, implementation):
    options, _ = oracle.as_given(given, implementation=implementation)
    return oracle.function(given.attend, given.constants(), **options)


def run(function, *arguments):
    """Under jit, and in the kernels if there is a GPU."""
    with slow_back_end.expected(False):
        return jax.jit(function)(*arguments)


@pytest.mark.parametrize(
    ("way", "program", "place"),
    [
        (way, program, place)
        for way in ways.WAYS.values()
        for program in PROGRAMS
        for place in derivatives.places(way)
        if place != "inside" or "remat" not in program
    ],
)
def test_in_a_program(way, program, place, implementation, dtype):
    each = derivatives.samples(way, dtype, SHAPE, OPTIONS, count=2)
    program = derivatives.prepare(each, program, place, implementation=implementation)
    with slow_back_end.expected(False):
        for found, given in zip(derivatives.run(*program), each, strict=True):
            assert_accurate(found, given)


@pytest.mark.parametrize("along", ["query key value sinks", "value", "sinks"])
@EVERY_WAY
def test_a_batch_of_tangents(way, along, implementation, dtype):
    """As in `jax.jacfwd` and `jax.hessian`, which require that nothing else gets that axis."""
    inputs = draw(dtype, **SHAPE)
    each = [sample(way, inputs, OPTIONS, along.split(), seed=i) for i in range(3)]
    each = [x.with_padding(np.nan) for x in each]
    derivative = functools.partial(way, function_of(each[0], implementation))
    mapped = jax.vmap(derivative, (None, None, 0), ways.Derivatives(None, 0, None, 0))
    found = run(mapped, *each[0].operands()[:2], stack(x.tangents for x in each))
    for i, given in enumerate(each):
        tangents, curvature = jax.tree.map(lambda x, i=i: x[i], (found.tangents, found.curvature))
        assert_accurate(found._replace(tangents=tangents, curvature=curvature), given)


@EVERY_WAY
def test_one_tangent_for_a_batch_of_queries(way, implementation, dtype):
    first = sample(way, draw(dtype, **SHAPE), OPTIONS)
    second = first._replace(inputs=first.inputs._replace(query=-first.inputs.query))
    arrays, *rest = first.operands()

    def derivative(query):
        return way(function_of(first, implementation), arrays | {"query": query}, *rest)

    found = run(jax.vmap(derivative), np.stack([first.inputs.query, second.inputs.query]))
    for i, given in enumerate([first, second]):
        assert_accurate(jax.tree.map(lambda x, i=i: x[i], found), given)


@pytest.mark.parametrize("under_jit", [True, False])
def test_linearize_and_its_transpose(under_jit, implementation, dtype):
    given = sample(ways.jvp, draw(dtype, **SHAPE), OPTIONS).with_padding(np.nan)

    def both(arrays, cotangents, tangents):
        results, push = jax.linearize(function_of(given, implementation), arrays)
        (gradients,) = jax.linear_transpose(push, arrays)(cotangents)
        return ways.Derivatives(results, push(tangents), gradients)

    assert_accurate(run(both, *given.operands()) if under_jit else both(*given.operands()), given)


def test_the_transpose_of_a_jvp(implementation, dtype):
    given = sample(ways.jvp, draw(dtype, **SHAPE), OPTIONS).with_padding(np.nan)

    def both(arrays, cotangents, tangents):
        push = functools.partial(ways.push_forward, function_of(given, implementation), arrays)
        (gradients,) = jax.linear_transpose(lambda x: push(x)[1], tangents)(cotangents)
        return ways.Derivatives(*push(tangents), gradients)

    assert_accurate(run(both, *given.operands()), given)


def test_a_linearized_gradient_and_its_transpose(implementation, dtype):
    """As in conjugate gradients, which apply one Hessian to many vectors."""
    given = sample(ways.forward_over_reverse, draw(dtype, **SHAPE), OPTIONS, [*TENSORS, "sinks"])
    given = given.with_padding(np.nan)

    def both(arrays, cotangents, tangents):
        def both_passes(arrays):
            results, pull_back = jax.vjp(function_of(given, implementation), arrays)
            return results, *pull_back(cotangents)

        (results, gradients), push = jax.linearize(both_passes, arrays)
        pushed, curvature = push(tangents)
        (mirrored,) = jax.linear_transpose(lambda x: push(x)[1], arrays)(tangents)
        return [ways.Derivatives(results, pushed, gradients, x) for x in (curvature, mirrored)]

    for found in run(both, *given.operands()):
        assert_accurate(found, given)


def in_a_while_loop(f, x, steps):
    """f(x), which only the last step computes."""
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(f, x))

    def step(state):
        i, own, _ = state
        return i + 1, x, f(own)

    start = 0, jax.tree.map(jnp.zeros_like, x), blank
    return lax.while_loop(lambda state: state[0] < steps, step, start)[2]


@pytest.mark.parametrize(
    ("way", "place"), [(ways.jvp, "outside"), *((way, "inside") for way in ways.WAYS.values())]
)
def test_a_while_loop(way, place, implementation, dtype):
    given = sample(way, draw(dtype, **SHAPE), OPTIONS).with_padding(np.nan)
    f = function_of(given, implementation)

    def derivative(operands, steps):
        if place == "outside":
            return way(lambda x: in_a_while_loop(f, x, steps), *operands)
        return in_a_while_loop(lambda x: way(f, *x), operands, steps)

    assert_accurate(run(derivative, given.operands(), 2), given)


@EVERY_WAY
def test_without_jit(way, implementation, dtype):
    given = sample(way, draw(dtype, **SHAPE), OPTIONS).with_padding(np.nan)
    assert_accurate(way(function_of(given, implementation), *given.operands()), given)


@pytest.mark.parametrize("way", [ways.forward_over_reverse, ways.reverse_over_reverse])
def test_second_derivatives_with_forward_mode_on(way, implementation, dtype):
    check(sample(way, draw(dtype, **SHAPE), OPTIONS), implementation, forward_mode=True)


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
@EVERY_WAY
def test_sharded_rows_and_heads_need_no_collective(way, how):
    given = sample(way, draw(jnp.float32, B=4, T=20, N=4, K=2, H=16), CAUSAL)
    mesh = mesh_of(AxisType.Explicit if how == "explicit" else AxisType.Auto)
    f = function_of(given, "xla")
    if how == "shard_map":
        f = jax.shard_map(f, mesh=mesh, in_specs=(BY_BATCH_AND_HEAD,), out_specs=BY_BATCH_AND_HEAD)
    placed = jax.device_put(given.operands(), NamedSharding(mesh, BY_BATCH_AND_HEAD))
    compiled = jax.jit(functools.partial(way, f)).lower(*placed).compile()
    assert not collectives(compiled)
    assert_accurate(jax.device_get(compiled(*placed)), given)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("way", [ways.meanflow, *ways.SECOND_ORDER])
def test_sharded_rows_share_their_sinks(way, kind):
    given, mesh = sample(way, draw(jnp.float32, **SHAPE), OPTIONS), mesh_of(kind)

    def placed(x):
        return jax.device_put(x, NamedSharding(mesh, P("data") if x.ndim > 1 else P()))

    derivative = jax.jit(functools.partial(way, function_of(given, "xla")))
    assert_accurate(jax.device_get(derivative(*jax.tree.map(placed, given.operands()))), given)


@pytest.mark.parametrize("way", [ways.jvp, *ways.SECOND_ORDER])
def test_a_sharded_batch_of_tangents_needs_no_collective(way):
    given, mesh = sample(way, draw(jnp.float32, **SHAPE), OPTIONS), mesh_of(AxisType.Explicit)
    *fixed, tangents = given.operands()
    fixed = jax.device_put(fixed, NamedSharding(mesh, P()))
    batch = jax.device_put(stack([tangents] * 2), NamedSharding(mesh, P("data")))
    mapped = jax.vmap(functools.partial(way, function_of(given, "xla")), (None, None, 0))
    with jax.set_mesh(mesh):
        compiled = jax.jit(mapped).lower(*fixed, batch).compile()
    assert not collectives(compiled)
    assert_accurate(jax.tree.map(lambda x: np.asarray(x)[1], compiled(*fixed, batch)), given)
