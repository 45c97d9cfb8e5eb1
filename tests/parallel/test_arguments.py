"""`context_parallel_attention` on meshes of several axes, and with arguments that are wrong."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jflash
from jflash import masks
from tests.support import oracle, term_cases, with_reference
from tests.support.cases import CAUSAL
from tests.support.meshes import mesh_of
from tests.support.oracle import assert_close, draw, with_gradients
from tests.support.ring import BY_TOKEN, STRATEGIES

each_strategy = pytest.mark.parametrize("strategy", STRATEGIES)
X = draw(jnp.float32, B=2, T=16, N=4, H=8).query
attend = functools.partial(
    jflash.context_parallel_attention, axis_name="ring", implementation="xla"
)
whole = functools.partial(jflash.attention, implementation="xla")


def mapped(function, shards=2, **how):
    mesh = Mesh(jax.devices("cpu")[:shards], "ring")
    return jax.shard_map(function, mesh=mesh, in_specs=BY_TOKEN, out_specs=BY_TOKEN, **how)


@each_strategy
@pytest.mark.parametrize(
    ("spec", "axis_name"),
    [
        (P("data", "model"), "model"),
        (P(None, ("data", "model")), ("data", "model")),
        (P(None, "data", "model"), "data"),
    ],
    ids=["beside the batch", "along two axes", "beside the heads"],
)
def test_a_mesh_of_two_axes(spec, axis_name, strategy):
    inputs = draw(jnp.float32, B=2, T=32, N=4, K=2, H=8)
    options = CAUSAL | term_cases.dropout(0.3)

    @jax.shard_map(mesh=mesh_of(), in_specs=spec, out_specs=spec)
    def on_shards(q, k, v):
        row, head = (spec[i] and lax.axis_index(spec[i]) if i < len(spec) else None for i in (0, 2))
        offsets = {"batch_offset": row, "head_offset": None if head is None else 2 * head}
        how = {"axis_name": axis_name, "strategy": strategy, "return_residual": True}
        return attend(q, k, v, **how, **offsets, **options)

    results = jax.jit(functools.partial(with_gradients, on_shards))(inputs)
    oracle.assert_accurate(results, inputs, **options)


@pytest.mark.parametrize(
    ("spec", "strategy"),
    [(P(None, "data", "model"), x) for x in (None, "ring")]
    + [(P("model", "data"), x) for x in ("all_to_all", "all_gather")],
    ids=["heads", "heads in a ring", "rows, all to all", "rows, all-gather"],
)
def test_beside_an_axis_that_the_map_does_not_name(spec, strategy):
    inputs = draw(jnp.float32, B=2, T=16, N=4, K=4, H=8)
    options = CAUSAL | {"sinks": with_reference.normal(4), "query_seq_lengths": np.int32([9, 16])}
    results = jax.device_get(in_a_partial_map(inputs, spec, strategy=strategy, **options))
    assert_close(results, oracle.reference(*inputs, **options)[:5], jnp.float32)


def test_all_to_all_cannot_share_out_heads_that_are_sharded():
    with pytest.raises(ValueError, match="heads are sharded along a mesh axis that"):
        in_a_partial_map(draw(jnp.float32, N=4), P(None, "data", "model"), strategy="all_to_all")


def in_a_partial_map(inputs, spec, **options):
    mesh = mesh_of(AxisType.Explicit)
    specs = {"in_specs": P(None, "data"), "out_specs": P(None, "data"), "axis_names": {"data"}}
    options |= {"axis_name": "data", "return_residual": True, "return_max_logits": True}
    on_shards = jax.shard_map(lambda *qkv: attend(*qkv, **options)[:2], mesh=mesh, **specs)
    placed = jax.device_put(inputs, NamedSharding(mesh, spec))
    with jax.set_mesh(mesh):
        return jax.jit(functools.partial(with_gradients, on_shards))(placed)


def test_axes_out_of_the_meshs_order():
    spec = P(None, ("model", "data"))
    on_shards = jax.shard_map(
        lambda x: attend(x, x, x, axis_name=spec[1]), mesh=mesh_of(), in_specs=spec, out_specs=spec
    )
    with pytest.raises(ValueError, match=r"axis_name must list .* \('data', 'model'\)"):
        jax.eval_shape(on_shards, X)


def test_axes_as_a_set():
    spec = P(None, ("data", "model"))

    @jax.shard_map(mesh=mesh_of(), in_specs=spec, out_specs=spec)
    def on_shards(x):
        return attend(x, x, x, axis_name={"model", "data"}, **CAUSAL)

    assert_close(jax.jit(on_shards)(X), whole(X, X, X, **CAUSAL), jnp.float32)


@pytest.mark.parametrize("function", [jflash.context_parallel_attention, jflash.ring_attention])
def test_keys_that_each_device_holds_whole_are_refused(function):
    with pytest.raises(ValueError, match="key must be sharded by token"):
        jax.eval_shape(mapped(lambda x: function(x, X, X, axis_name="ring")), X)
    with pytest.raises(ValueError, match="value must be sharded by token"):
        jax.eval_shape(mapped(lambda x: function(x, x, X[:, :8], axis_name="ring")), X)


@each_strategy
def test_ids_of_each_side_in_a_complement(strategy):
    ids = np.int32([[0, 1, 2, -1] * 4]), np.int32([[1] * 7 + [0] * 8 + [-1]])

    def with_ids(function, x, *ids):
        return function(x, x, x, mask=~masks.Segments(*ids), **CAUSAL)

    on_shards = mapped(functools.partial(with_ids, functools.partial(attend, strategy=strategy)))
    assert_close(jax.jit(on_shards)(X, *ids), with_ids(whole, X, *ids), jnp.float32)


#: Each makes options of a number.
OF_A_NUMBER = {
    "sinks": lambda n: {"sinks": jnp.full(4, n, jnp.float32)},
    "scale": lambda n: {"scale": 0.5 + n},
    "captured": lambda n: {"score_mod": lambda s, b, h, i, j: s + (i > j) * n},
    "layout": lambda n: {"mask": masks.Blocks(jnp.eye(4, dtype=bool) | (n > 0), 4)},
    "window": lambda n: {"local_window_size": (3 + n, 0)},
}


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", OF_A_NUMBER)
def test_options_that_differ_between_devices_give_nan(name, check_vma):
    def with_own(x, numbers):
        return attend(x, x, x, **OF_A_NUMBER[name](numbers[0, 0]))

    run = jax.jit(mapped(with_own, check_vma=check_vma))
    want = whole(X, X, X, **OF_A_NUMBER[name](np.int32(1)))
    assert_close(run(X, np.int32([[1, 1]])), want, jnp.float32)
    assert np.isnan(run(X, np.int32([[0, 1]]))).all()


def test_options_whose_type_varies_have_gradients():
    """As a parameter does that is gathered from its shards."""

    def with_gathered(x, share):
        return attend(x, x, x, sinks=lax.all_gather(share[0], "ring", tiled=True), **CAUSAL)

    def gradient(function):
        return jax.jit(jax.grad(lambda x: (function(X, x) ** 2).sum()))(with_reference.normal(1, 4))

    want = gradient(lambda x, sinks: whole(x, x, x, sinks=sinks[0], **CAUSAL))
    assert_close(gradient(mapped(with_gathered)), want, jnp.float32)


def test_the_first_devices_dropout_key_serves_all():
    def with_key(function, x, number):
        key = jax.random.fold_in(term_cases.KEY, number)
        return function(x, x, x, dropout_rate=0.5, dropout_key=key)

    got = jax.jit(mapped(lambda x: with_key(attend, x, lax.axis_index("ring"))))(X)
    assert_close(got, with_key(whole, X, 0), jnp.float32)


@each_strategy
def test_without_jit_and_with_debug_infs(strategy):
    """The lse of padding is -inf on its way back."""
    options = CAUSAL | {"query_seq_lengths": 11, "return_residual": True}
    want = whole(X, X, X, **options)[0]
    on_shards = mapped(lambda x: attend(x, x, x, strategy=strategy, **options)[0])
    placed = jax.device_put(X, NamedSharding(Mesh(jax.devices("cpu")[:2], "ring"), BY_TOKEN))
    with jax.debug_infs(True):
        assert_close(on_shards(placed), want, jnp.float32)


def test_no_keys():
    got = jax.jit(mapped(lambda x: attend(x, x[:, :0], x[:, :0], strategy="all_to_all")))(X)
    np.testing.assert_array_equal(got, np.zeros_like(X))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategy": "ulysses"}, "strategy must be None or one of .*all_to_all"),
        ({"strategy": ["ring"]}, "strategy must be None or one of"),
        ({"strategy": "all_to_all"}, "4 devices do not divide 2"),
        ({"axis_name": "other"}, "axis_name must name an axis"),
        ({"order": "striped"}, "order must be one of"),
        ({"bias": np.zeros((3, 3))}, "context_parallel_attention takes no bias"),
        ({"mask": np.ones((3, 3), bool)}, "no boolean array as mask"),
        ({"mask": np.ones((12, 12), bool)}, "no boolean array as mask"),
        ({"mask": masks.Tree(np.arange(12) - 1)}, "no tree of drafts"),
        ({"axis_name": 0}, "axis_name must name an axis"),
        ({"axis_name": {"ring", "other"}}, "axis_name must name an axis"),
        ({"forward_mode": True}, "forward_mode must be False"),
        ({"score_mod": lambda s, *_: s + lax.axis_index("ring")}, "score_mod reads the device's"),
        ({"causal": True}, "causal"),
    ],
)
def test_refuses(options, message):
    x = np.zeros((1, 12, 2, 8), np.float32)
    with pytest.raises((TypeError, ValueError), match=message):
        jax.eval_shape(mapped(lambda x: attend(x, x, x, **options), shards=4), x)
