"""Both modes of differentiation, composed with each other and with JAX's other transformations."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jflash.sparse import bsr_dense_mm, bsr_softmax, sampled_addmm
from tests.support.meshes import collectives
from tests.support.oracle import assert_close
from tests.support.sparse.dense import draw, normal, wide
from tests.support.sparse.tangents import directions

DRAWN = draw((48, 48), 16, "f4", layout=np.tri(3, dtype=bool))
#: The blocks, a dense operand, and alpha and beta.
ARGUMENTS = np.asarray(DRAWN.bsr.data), normal((48, 8), "f4"), np.array([0.25, -0.5], "f4")


def chain(data, x, factors):
    """All three operations."""
    alpha, beta = factors
    scores = sampled_addmm(DRAWN.with_data(data), x, x.mT, alpha=alpha, beta=beta)
    return bsr_dense_mm(bsr_softmax(scores), x)


def dense_chain(data, x, factors):
    rows, columns = DRAWN.layout.nonzero()
    matrix = jnp.zeros((3, 16, 3, 16)).at[rows, :, columns].set(data).reshape(48, 48)
    logits = factors[0] * x @ x.mT + factors[1] * matrix
    return jax.nn.softmax(logits, where=DRAWN.is_stored) @ x


def in_float64(program, *arguments):
    with jax.enable_x64():
        found = jax.jit(lambda *x: program(dense_chain, *x))(*jax.tree.map(wide, arguments))
        return jax.device_get(found)


def check(program):
    """`program` takes a chain, its arguments, and a direction for each."""
    arguments = ARGUMENTS, tuple(0.25 * x for x in directions(*ARGUMENTS))
    got = jax.jit(lambda *x: program(chain, *x))(*arguments)
    assert_close(got, in_float64(program, *arguments), jnp.float32)


def gradient(function):
    return jax.grad(lambda x: jnp.sin(function(*x)).sum())


def jvp_of_grad(function, x, v):
    return jax.jvp(gradient(function), [x], [v])[1]


def grad_of_jvp(function, x, v):
    return jax.grad(lambda x, v: jnp.sin(jax.jvp(function, x, v)[1]).sum(), (0, 1))(x, v)


def grad_of_grad(function, x, v):
    return jax.grad(lambda x: sum(map(jnp.vdot, gradient(function)(x), v)))(x)


def jvp_of_jvp(function, x, v):
    return jax.jvp(lambda x: jax.jvp(function, x, v)[1], [x], [v])[1]


def jacfwd(function, x, _):
    return jax.jacfwd(function, 2)(*x)


def linearize(function, x, v):
    """The transpose of a mapped tangent has more batch rows than the residuals."""
    linear = jax.vmap(jax.linearize(function, *x)[1])
    two = [jnp.stack(pair) for pair in zip(x, v, strict=True)]
    return linear(*two), jax.linear_transpose(linear, *two)(linear(*two))


def grad_of_scanned_jvp(function, x, v):
    @jax.checkpoint
    def layer(y, data):
        out, tangent = jax.jvp(lambda y: function(data, y, x[2]), [y], [v[1]])
        return jnp.tanh(out + tangent), None

    layers = jnp.stack([x[0], v[0]])
    return gradient(lambda *x: jax.lax.scan(layer, *x)[0])((x[1], layers))


def grad_of_mapped_factors(function, x, v):
    """The rows that share an operand have different scales."""
    return gradient(jax.vmap(function, (None, None, 0)))((*x[:2], jnp.stack([x[2], v[2]])))


@pytest.mark.parametrize(
    "program",
    [
        jvp_of_grad,
        grad_of_jvp,
        grad_of_grad,
        jvp_of_jvp,
        jacfwd,
        linearize,
        grad_of_scanned_jvp,
        grad_of_mapped_factors,
    ],
)
def test_program(program, sparse_kernels):
    check(program)


@pytest.mark.needs("triton package")
@pytest.mark.parametrize("program", [grad_of_jvp, linearize])
def test_program_in_the_interpreter(program, interpreted_triton):
    check(program)


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_a_sharded_tangent_needs_no_collective(how, sparse_kernels):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("batch",), (kind,), devices=jax.devices("cpu"))
    x = ARGUMENTS[0], normal((4, 48, 8), "f4"), ARGUMENTS[2]
    given, specs = (x, tuple(directions(*x))), (P(), P("batch"), P())
    function = chain
    if how == "shard_map":
        function = jax.shard_map(chain, mesh=mesh, in_specs=specs, out_specs=P("batch"))
    placed = jax.device_put(given, (tuple(NamedSharding(mesh, spec) for spec in specs),) * 2)
    with jax.set_mesh(mesh):
        compiled = jax.jit(lambda *x: jax.jvp(function, *x)).lower(*placed).compile()
        got = jax.device_get(compiled(*placed))
    assert_close(got, in_float64(jax.jvp, *given), jnp.float32)
    assert not collectives(compiled)


def test_a_sharded_batch_of_tangents_needs_no_collective(sparse_kernels):
    def mapped(x, tangents):
        return jax.vmap(lambda one: jax.jvp(chain, x, one)[1])(tangents)

    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    given = tuple(ARGUMENTS), tuple(normal((4, *np.shape(x)), "f4") for x in ARGUMENTS)
    placed = jax.device_put(given, tuple(NamedSharding(mesh, spec) for spec in (P(), P("batch"))))
    with jax.set_mesh(mesh):
        compiled = jax.jit(mapped).lower(*placed).compile()
        got = jax.device_get(compiled(*placed))
    assert_close(got, jax.jit(mapped)(*given), jnp.float32)
    assert not collectives(compiled)
