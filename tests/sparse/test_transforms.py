"""The block-sparse operations under jit, vmap, sharding and higher derivatives, and their cost."""

import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from jflash.sparse import (
    BSR,
    bsr_dense_mm,
    bsr_softmax,
    sampled_addmm,
    scaled_dot_product_attention,
)
from tests.support.meshes import collectives
from tests.support.oracle import assert_close
from tests.support.sparse.cases import also_interpreted
from tests.support.sparse.dense import draw, normal

pytestmark = pytest.mark.usefixtures("sparse_kernels")


def chain(bsr, x):
    """All three operations."""
    return bsr_dense_mm(bsr_softmax(sampled_addmm(bsr, x, x.mT, alpha=0.25)), x)


def loss(data, indices, indptr, x):
    return jnp.sin(chain(BSR(data, indices, indptr, (x.shape[-2],) * 2), x)).sum()


def dense_loss(data, indices, indptr, x):
    shape = (x.shape[-2],) * 2
    matrix, ones = (BSR(y, indices, indptr, shape).todense() for y in (data, jnp.ones_like(data)))
    return jnp.sin(jax.nn.softmax(matrix + 0.25 * x @ x.mT, where=ones > 0) @ x).sum()


def arguments(*batch):
    return *jax.tree.leaves(draw((*batch, 48, 48), 16, "f4").bsr), normal((*batch, 48, 8), "f4")


def step(function):
    return jax.value_and_grad(function, (0, 3))


def test_a_new_pattern_compiles_nothing(compiles):
    stack, x = draw((2, 48, 48), 16, "f4").bsr, jnp.ones((48, 8))
    first, second = (jax.tree.map(lambda x, i=i: x[i], stack) for i in range(2))
    for function in (jax.jit(chain), chain):
        assert not np.allclose(first.indices, second.indices)
        function(first, x)
        assert not compiles(lambda function=function: function(second, x))


def test_the_gradient_of_a_whole_bsr():
    data, indices, indptr, x = arguments()
    bsr = BSR(data, indices, indptr, (48, 48))
    found = jax.grad(lambda bsr: jnp.sin(chain(bsr, x)).sum(), allow_int=True)(bsr)
    assert_close(found.data, jax.grad(dense_loss)(data, indices, indptr, x), jnp.float32)


@pytest.mark.parametrize(
    "axes",
    [(0, 0, 0, 0), (0, None, None, None), (None, 0, 0, None), (None, None, None, 0)],
    ids=str,
)
def test_vmap(axes):
    given = [x if axis == 0 else x[0] for x, axis in zip(arguments(3), axes, strict=True)]

    def both_orders(function):
        outside = step(lambda *x: jax.vmap(function, axes)(*x).sum())
        return jax.jit(lambda *x: (jax.vmap(step(function), axes)(*x), outside(*x)))(*given)

    assert_close(both_orders(loss), both_orders(dense_loss), jnp.float32)


def test_vmap_over_a_bsr_and_over_a_factor():
    bsr, x = draw((3, 48, 48), 16, "f4").bsr, normal((3, 48, 8), "f4")
    assert_close(jax.vmap(chain)(bsr, x), chain(bsr, x), jnp.float32)
    scaled = jax.vmap(lambda alpha: sampled_addmm(bsr, x, x.mT, alpha=alpha))(jnp.arange(2.0))
    assert scaled.shape == (2, 3, 48, 48)
    assert_close(scaled.data, jnp.stack([bsr.data, sampled_addmm(bsr, x, x.mT).data]), jnp.float32)


def test_second_derivatives_scan_and_checkpoint():
    *pattern, x = arguments()

    def derivatives(function):
        def layers(x):
            layer = jax.checkpoint(lambda x, _: (jnp.tanh(x), function(*pattern, x)))
            return jax.lax.scan(layer, x, length=2)[1].sum()

        slope = jax.grad(lambda x: function(*pattern, x))
        twice = jax.grad(lambda x: jnp.vdot(slope(x), x))
        return jax.jit(lambda x: (jax.grad(layers)(x), twice(x), jax.jvp(slope, [x], [x])[1]))(x)

    assert_close(derivatives(loss), derivatives(dense_loss), jnp.float32)


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_a_sharded_batch_is_not_gathered(how, is_shared):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh = jax.make_mesh((4,), ("batch",), (kind,), devices=jax.devices("cpu"))
    given = [*(arguments() if is_shared else arguments(4))[:3], normal((4, 48, 8), "f4")]
    specs = (*[P() if is_shared else P("batch")] * 3, P("batch"))
    function = loss
    if how == "shard_map":
        function = jax.shard_map(
            lambda *x: jax.lax.psum(loss(*x), "batch"), mesh=mesh, in_specs=specs, out_specs=P()
        )
    want = jax.jit(step(loss))(*given)
    placed = [jax.device_put(x, NamedSharding(mesh, y)) for x, y in zip(given, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = jax.jit(step(function)).lower(*placed).compile()
        assert_close(compiled(*placed), want, jnp.float32)
    assert set(collectives(compiled)) <= {"all-reduce"}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("shared", [(), (4, 1), (2,), (4, 2)], ids=str)
def test_attention_on_a_sharded_batch(kind, shared):
    mesh = jax.make_mesh((4,), ("batch",), (kind,), devices=jax.devices("cpu"))
    given, mask = (
        [normal((*x, 48, 8), "f4") for x in ((4, 2), shared)],
        draw((48, 48), 16, bool).bsr,
    )
    function = jax.jit(
        jax.grad(lambda q, k: jnp.sin(scaled_dot_product_attention(q, k, k, mask)).sum(), (0, 1))
    )
    want = function(*given)
    specs = [P("batch") if len(x) == 4 else P() for x in given]
    placed = [jax.device_put(x, NamedSharding(mesh, y)) for x, y in zip(given, specs, strict=True)]
    with jax.set_mesh(mesh):
        compiled = function.lower(*placed).compile()
        assert_close(compiled(*placed), want, jnp.float32)
    assert set(collectives(compiled)) <= {"all-reduce"}


@pytest.mark.xfail(
    jax.__version_info__ < (0, 11),
    reason="on JAX 0.10, `todense` fails in `jnp.searchsorted` for a batch on an Explicit axis",
    raises=ValueError,
    strict=True,
)
def test_conversions_of_an_explicitly_sharded_batch():
    mesh = jax.make_mesh((4,), ("batch",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    x = normal((4, 4, 4), "f4")
    round_trip = jax.jit(lambda x: BSR.fromdense(x, 2, 4).todense())
    with jax.set_mesh(mesh):
        np.testing.assert_array_equal(round_trip(jax.device_put(x, P("batch"))), x)


@also_interpreted
def test_bad_traced_patterns_stay_in_bounds(monkeypatch):
    """memcheck runs this without jit, where the constructor would refuse the patterns."""
    monkeypatch.setattr("jflash.sparse._bsr._check_pattern", lambda *_: None)
    data, indices, indptr, x = arguments()
    function, wild = jax.jit(step(loss)), np.array([2**31 - 1, -(2**31), 3, -1], np.int32)
    want = function(data, indices, indptr, x)
    for bad in itertools.product([indices, wild], [indptr, wild, wild[::-1], indptr[::-1]]):
        is_good = bad[0] is indices and bad[1] is indptr
        assert all(np.isnan(y).all() != is_good for y in jax.tree.leaves(function(data, *bad, x)))
    assert_close(function(data, indices, indptr, x), want, jnp.float32)


def test_nothing_is_made_dense():
    """A dense matrix, or even its layout, would have 2^40 or 2^32 elements."""
    side, nnz = 2**20, 3
    indptr = np.minimum(np.arange(side // 16 + 1), nnz)
    given = normal((nnz, 16, 16), "f4"), np.array([0, 65535, 7]), indptr, normal((side, 2), "f4")
    compiled = jax.jit(step(loss)).lower(*given).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 16 * given[3].nbytes
    rows = np.flatnonzero(np.asarray(compiled(*given)[1][1]).any(1)) // 16
    assert set(rows) == {0, 1, 2, 7, 65535}


def test_a_shared_sparse_operand_is_not_copied():
    bsr, x = draw((1024, 1024), 64, "f4", share=0.5).bsr, jnp.ones((512, 1024, 1))

    def product(data, x):
        return bsr_dense_mm(BSR(data, bsr.indices, bsr.indptr, bsr.shape), x)

    def sizes(function):
        text = jax.jit(function).lower(bsr.data, x).compile().as_text()
        return [np.prod(list(map(int, x.split(",")))) for x in re.findall(r"f32\[([\d,]+)\]", text)]

    for function in (
        jax.grad(lambda *x: (product(*x) ** 2).sum(), (0, 1)),
        jax.vmap(product, (None, 0)),
    ):
        assert max(sizes(function)) <= len(x) * bsr.data.size // 4
