"""Batch and head sharding, on four CPU devices."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jflash
from jflash._api import serve, term_options
from jflash._backends.base import Device
from jflash._backends.gpu import score_mod
from jflash._backends.xla import Xla
from tests.support import oracle, term_cases, with_reference
from tests.support.cases import ints
from tests.support.meshes import BY_BATCH_AND_HEAD, OF_A_PARTIAL_MAP, collectives, mesh_of
from tests.support.oracle import Inputs, assert_accurate, assert_close, draw, with_gradients
from tests.support.sharded_calls import (
    ALL_SPECS,
    ALL_TERMS,
    IDS,
    LAYOUT,
    LENGTHS,
    TABLE,
    all_on_a_mesh,
    every_mask,
    everything,
    is_striped,
)


def check_sharded(function, mesh, inputs, spec, key_spec=None):
    """Returns the collectives in the compiled program, and its results."""
    key_spec = spec if key_spec is None else key_spec
    specs = Inputs(spec, key_spec, key_spec, spec, spec), P(*spec[:1])
    placed = jax.tree.map(
        lambda x, spec: jax.device_put(x, NamedSharding(mesh, spec)), (inputs, LENGTHS), specs
    )
    compiled = jax.jit(function).lower(*placed).compile()
    results = compiled(*placed)
    assert_accurate(results, inputs, is_causal=True, key_value_seq_lengths=LENGTHS)
    return collectives(compiled), results


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    ("spec", "K"),
    [
        (BY_BATCH_AND_HEAD, 8),
        (BY_BATCH_AND_HEAD, 2),
        (P(("model", "data")), 1),
        (P(None, None, ("data", "model")), 4),
    ],
    ids=str,
)
def test_no_collective(kind, spec, K):
    mesh, inputs = mesh_of(kind), draw(jnp.float32, B=4, T=70, N=8, K=K)
    found, results = check_sharded(everything, mesh, inputs, spec)
    assert not found
    for result in results:
        assert result.sharding.is_equivalent_to(NamedSharding(mesh, spec), result.ndim)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_no_collective_under_vmap(kind):
    inputs = draw(jnp.float32, B=4, T=70, N=4, K=2)
    assert not check_sharded(jax.vmap(everything), mesh_of(kind), inputs, BY_BATCH_AND_HEAD)[0]


@pytest.mark.parametrize("manual", [{"data", "model"}, {"data"}], ids=len)
def test_inside_shard_map(manual):
    spec = BY_BATCH_AND_HEAD if "model" in manual else P("data")
    mapped = jax.shard_map(
        everything, mesh=mesh_of(), in_specs=(spec, P("data")), out_specs=spec, axis_names=manual
    )
    assert not check_sharded(mapped, mesh_of(), draw(jnp.float32, B=4, T=70, N=4, K=2), spec)[0]


@pytest.mark.parametrize(
    ("kind", "K", "want"),
    [
        (AxisType.Explicit, 2, set()),
        (AxisType.Explicit, 1, {"all-reduce"}),
        (AxisType.Auto, 2, {"all-gather"}),
    ],
    ids=["whole groups", "one key head", "auto"],
)
def test_heads_on_an_axis_that_shard_map_leaves_alone(kind, K, want):
    mesh, inputs = mesh_of(kind), draw(jnp.float32, B=4, T=70, N=4, K=K)
    specs = {"in_specs": P("data"), "out_specs": P("data")}
    mapped = jax.shard_map(everything, mesh=mesh, **specs, axis_names={"data"})
    key_spec = BY_BATCH_AND_HEAD if K > 1 else P("data")
    found, _ = check_sharded(mapped, mesh, inputs, BY_BATCH_AND_HEAD, key_spec)
    assert found == want | OF_A_PARTIAL_MAP


@pytest.mark.parametrize(
    ("kind", "S"),
    [(AxisType.Explicit, 9), (AxisType.Explicit, 0), (AxisType.Auto, 0)],
    ids=["vmap", "no keys", "no keys, auto"],
)
def test_vmap_over_an_axis_that_shard_map_leaves_alone(kind, S):
    """The gradient is taken inside: XLA crashes where a shard_map keeps an empty array for it."""

    @jax.vmap
    @jax.grad
    def gradient(x):
        options = {"sinks": np.ones(2, np.float32), "implementation": "xla"}
        out, lse = jflash.attention(x, x[:, :S], x[:, :S], **options, return_residual=True)
        return jnp.sin(out + x * lse[..., None]).sum()

    mesh, x = mesh_of(kind), with_reference.normal(2, 2, 9, 2, 8)
    specs = {"in_specs": P(None, "data"), "out_specs": P(None, "data")}
    mapped = jax.shard_map(gradient, mesh=mesh, **specs, axis_names={"data"})
    want = jax.jit(gradient)(x)
    with jax.set_mesh(mesh):
        got = jax.jit(mapped)(jax.device_put(x, P("model", "data")))
    assert_close(got, want, jnp.float32)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("K", [1, 2])
def test_fewer_key_heads_than_shards_only_sums_their_gradients(kind, K):
    inputs = draw(jnp.float32, B=4, T=70, N=8, K=K)
    found, _ = check_sharded(everything, mesh_of(kind, (1, 4)), inputs, BY_BATCH_AND_HEAD, P())
    assert found == {"all-reduce"}


@pytest.mark.parametrize(("N", "K"), [(8, 2), (6, 6), (6, 2), (12, 3)])
def test_heads_that_do_not_divide_among_the_shards_of_their_projection(N, K):
    inputs, mesh = draw(jnp.float32, B=4, T=70, N=N, K=K), mesh_of(shape=(1, 4))

    def from_features(inputs, lengths):
        def resharded(x):
            features = x.reshape(4, 70, -1)
            sharding = NamedSharding(mesh, BY_BATCH_AND_HEAD)
            return jax.lax.with_sharding_constraint(features, sharding).reshape(x.shape)

        return everything(Inputs(*map(resharded, inputs[:4]), inputs.d_lse), lengths)

    check_sharded(from_features, mesh, inputs, P("data"))


@pytest.mark.parametrize("sharded", [("query",), ("key", "value")])
def test_plain_arrays_beside_an_explicit_mesh(sharded):
    inputs = draw(jnp.float32, B=4, T=70)
    sharding = NamedSharding(mesh_of(AxisType.Explicit), BY_BATCH_AND_HEAD)
    named = dict(zip(Inputs._fields[:3], inputs, strict=False))

    def loss(arrays):
        return (jflash.attention(**named | arrays, implementation="xla") ** 2).sum()

    arrays, gradient = {name: named[name] for name in sharded}, jax.jit(jax.grad(loss))
    assert_close(gradient(jax.device_put(arrays, sharding)), gradient(arrays), jnp.float32)


def is_near(b, n, i, j, table):
    """Has a call, a loop and a branch, whose jaxprs each know their mesh."""
    if not isinstance(i, jax.Array):
        return np.where(i > j, i - j, 9) < table[n] + b + np.searchsorted(ints(20, 50), j)
    ends, zero = jnp.asarray(ints(20, 50)), 0 * i * j * table[n] * b
    reach = jax.lax.cond(i >= 0, lambda: jnp.searchsorted(ends, j + zero), lambda: zero)
    return jnp.where(i > j, i - j, 9) < jax.nn.relu(table[n]) + b + reach


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_masks_need_no_collective(kind):
    def masked(inputs, ids, layout, table):
        mask = every_mask(ids, layout, with_reference.function(is_near, table)).mask
        return with_gradients(
            functools.partial(jflash.attention, mask=mask, return_residual=True), inputs
        )

    inputs, mesh = draw(jnp.float32, B=4, T=70, N=4, K=2), mesh_of(kind)
    specs = BY_BATCH_AND_HEAD, P("data"), P("data", "model"), P()
    placed = jax.device_put(
        (inputs, IDS, LAYOUT, TABLE), tuple(NamedSharding(mesh, x) for x in specs)
    )
    with jax.set_mesh(mesh):
        compiled = jax.jit(masked).lower(*placed).compile()
    want = every_mask(IDS, LAYOUT, with_reference.function(is_near, TABLE))
    assert_accurate(compiled(*placed), inputs, mask=want)
    assert not collectives(compiled)


@pytest.mark.parametrize("made", ["inside", "outside"])
def test_masks_inside_shard_map(made):
    """Without offsets, b and n count a shard's own rows and heads."""

    def masked(inputs, ids, layout, table):
        near = with_reference.function(is_near, table) if made == "inside" else outside
        mask = every_mask(ids, layout, near).mask
        options = {"mask": mask, "query_offset": 0 * ids[:, 0], "return_residual": True}
        return with_gradients(functools.partial(jflash.attention, **options), inputs)

    inputs, outside = (
        draw(jnp.float32, B=4, T=70, N=4, K=2),
        with_reference.function(is_near, TABLE[:2]),
    )
    specs = BY_BATCH_AND_HEAD, P("data"), P("data", "model"), P("model")
    mapped = jax.shard_map(masked, mesh=mesh_of(), in_specs=specs, out_specs=BY_BATCH_AND_HEAD)
    table = np.tile(TABLE[:2], 2)
    want = every_mask(
        IDS, LAYOUT, with_reference.function(lambda b, *at: is_near(b % 2, *at), table)
    )
    assert_accurate(jax.jit(mapped)(inputs, IDS, LAYOUT, table), inputs, mask=want)


def collective_sizes(compiled):
    """The shapes that collectives return."""
    lines = re.findall(
        r"= (.*?) (?:all-\w+|all-to-all|collective-permute)(?:-start)?\(", compiled.as_text()
    )
    return {shape for line in lines for shape in re.findall(r"\[([\d,]*)\]", line)}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("learns", [False, True])
def test_terms_only_sum_their_own_gradients(kind, learns):
    inputs, mesh = draw(jnp.float32, B=4, T=70, N=4, K=2), mesh_of(kind)
    options = term_cases.everything(4, 4, 70, 70) | {"score_mod": term_cases.alibi(4)}
    (arrays,), attend = oracle.learned(options), functools.partial(oracle.attend, **options)

    def function(inputs, arrays):
        if learns:
            return with_gradients(attend, inputs, arrays)
        return with_gradients(functools.partial(attend, arrays=arrays), inputs)

    specs = {"bias": P(None, "model"), "sinks": P("model"), "alibi_slopes": P(), "slope": P()}
    shardings = jax.tree.map(lambda x: NamedSharding(mesh, x), (BY_BATCH_AND_HEAD, specs))
    placed = jax.device_put((inputs, arrays), shardings)
    with jax.set_mesh(mesh):
        compiled = jax.jit(function).lower(*placed).compile()
    if learns:
        assert_accurate(compiled(*placed), inputs, **options)
        assert collective_sizes(compiled) <= {"1,2,70,70", "1,2", "1,4", "2", "4"}
    else:
        assert not collectives(compiled)


def test_terms_inside_shard_map():
    inputs, terms = draw(jnp.float32, B=4, T=70, N=4, K=2), {"bias": with_reference.normal(70, 70)}
    terms["sinks"], specs = with_reference.normal(4), {"bias": P(), "sinks": P("model")}
    mapped = jax.shard_map(
        functools.partial(oracle.attend, **terms),
        mesh=mesh_of(),
        in_specs=(*[BY_BATCH_AND_HEAD] * 3, specs),
        out_specs=BY_BATCH_AND_HEAD,
    )
    results = jax.jit(functools.partial(with_gradients, mapped))(inputs, terms)
    assert_accurate(results, inputs, **terms)


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_a_mesh_does_not_change_how_a_users_functions_are_read(how):
    """Else the GPU kernels would refuse the `score_mod`, and the mask would get a larger table."""

    def read(table):
        def modified(s, b, n, i, j):
            return jax.nn.relu(s) - jax.nn.relu(table[n] * abs(i - j))

        program = term_options.parse_score_mod(modified, jnp.bfloat16).program
        found.append([each.kind for each in score_mod.split.__wrapped__(program).tables])
        function = jflash.masks.FromFunction(lambda b, n, i, j: i < table[j]).fn
        found.append(list(map(function.reads, range(4))))
        return table

    found, mesh = [], mesh_of(AxisType.Explicit if how == "explicit" else AxisType.Auto)
    read(jnp.ones(4))
    if how == "shard_map":
        read = jax.shard_map(read, in_specs=P("model"), out_specs=P("model"))
    with jax.set_mesh(mesh):
        jax.eval_shape(read, jnp.ones(4))
    assert found[2:] == found[:2]
    assert found[1] == [False, False, True, True]


@pytest.mark.parametrize("rule", [jax.custom_jvp, jax.custom_vjp])
def test_a_users_derivative_holds_inside_shard_map(rule):
    steep = rule(lambda x: x)
    if rule is jax.custom_jvp:
        steep.defjvp(lambda xs, ts: (xs[0], 3 * ts[0]))
    else:
        steep.defvjp(lambda x: (x, None), lambda _, t: (3 * t,))

    def attend(q, k, v, gains):
        def modified(s, b, n, i, j):
            return steep(s) * steep(gains[n])

        return jflash.attention(q, k, v, score_mod=modified, return_residual=True)

    specs = *[BY_BATCH_AND_HEAD] * 3, P("model")
    mapped = jax.shard_map(attend, mesh=mesh_of(), in_specs=specs, out_specs=BY_BATCH_AND_HEAD)
    arrays = draw(jnp.float32, B=2, T=20), with_reference.normal(2)
    got, want = (jax.jit(functools.partial(with_gradients, f))(*arrays) for f in (mapped, attend))
    assert_close(got, want, jnp.float32)


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_everything_at_once_is_as_on_one_device(how):
    inputs = draw(jnp.float32, B=4, T=70, N=4, K=2)
    mesh = mesh_of(AxisType.Explicit if how == "explicit" else AxisType.Auto)
    arrays = (
        jax.tree.map(lambda x: np.stack([x, x]), inputs),
        IDS,
        LAYOUT,
        *oracle.learned(ALL_TERMS),
    )
    placed = jax.device_put(arrays, jax.tree.map(lambda x: NamedSharding(mesh, x), ALL_SPECS))
    with jax.set_mesh(mesh):
        compiled = all_on_a_mesh(how, mesh).lower(*placed).compile()
    assert not collectives(compiled)
    mask = every_mask(IDS, LAYOUT, with_reference.function(is_striped))
    want = oracle.run(inputs, mask=mask, implementation="xla", **ALL_TERMS)[:5]
    assert_close([np.asarray(x)[1] for x in compiled(*placed)], want, jnp.float32)


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map", "shard_map of one axis"])
def test_higher_derivatives_need_no_collective(how):
    def derivatives(q, k, v):
        def attend(q):
            return jflash.attention(
                q, k, v, is_causal=True, forward_mode=True, implementation="xla"
            )

        def gradient(q):
            return jax.vjp(attend, q)[1](q)[0]

        return jax.jvp(attend, [q], [q])[1], jax.vjp(gradient, q)[1](q)[0]

    mesh = mesh_of(AxisType.Explicit if how == "explicit" else AxisType.Auto)
    qkv, function, spec = draw(jnp.float32, B=4, T=20, N=4, K=2)[:3], derivatives, BY_BATCH_AND_HEAD
    if "shard_map" in how:
        spec, names = (P("data"), {"data"}) if "one" in how else (spec, {"data", "model"})
        function = jax.shard_map(
            function, mesh=mesh, in_specs=spec, out_specs=spec, axis_names=names
        )
    placed = jax.device_put(qkv, NamedSharding(mesh, spec))
    compiled = jax.jit(function).lower(*placed).compile()
    assert not collectives(compiled)
    assert_close(compiled(*placed), jax.jit(derivatives)(*qkv), jnp.float32)


def test_plot_of_sharded_ids():
    axes, mesh = (
        pytest.importorskip("matplotlib.figure").Figure().subplots(),
        mesh_of(AxisType.Explicit),
    )
    with jax.set_mesh(mesh):
        jflash.masks.plot(jflash.masks.Segments(jax.device_put(IDS, P("data"))), batch=2, ax=axes)
    np.testing.assert_array_equal(axes.images[0].get_array() >= 2, IDS[2] == IDS[2, :, None])


def test_outside_jit():
    inputs = draw(jnp.float32, B=4, T=70)
    sharding = NamedSharding(mesh_of(), BY_BATCH_AND_HEAD)
    results = everything(jax.device_put(inputs, sharding), LENGTHS)
    assert results[0].sharding.is_equivalent_to(sharding, 4)
    assert_accurate(results, inputs, is_causal=True, key_value_seq_lengths=LENGTHS)


@dataclasses.dataclass(frozen=True)
class ReportsIds(Xla):
    def forward(self, problem):
        result = super().forward(problem)
        ids = 10 * problem.batch_ids[:, None, None] + problem.head_ids[..., None]
        return result._replace(lse=0 * result.lse + ids)


def test_kernels_get_the_users_batch_and_head_ids(monkeypatch):
    device = Device("cpu", "cpu")
    monkeypatch.setattr(serve, "backend_for", lambda *_: ReportsIds(device))
    x = jax.device_put(
        np.ones((3, 4, 5, 6, 8)), NamedSharding(mesh_of(), P(None, *BY_BATCH_AND_HEAD))
    )
    _, ids = jax.vmap(lambda x: jflash.attention(x, x, x, return_residual=True))(x)
    want = 10 * np.arange(4)[:, None, None] + np.arange(6)
    np.testing.assert_array_equal(ids, np.broadcast_to(want, (3, 4, 5, 6)))


@pytest.mark.parametrize("of_the_rest", [P(), P("data"), P(None, "data")])
@pytest.mark.parametrize("mapped", [0, 1], ids=["queries", "keys"])
def test_a_sharded_vmap_closes_over_sharded_arrays(mapped, of_the_rest):
    """Those that are not mapped may use the mesh axis of the one that is."""
    tensors, mesh = draw(jnp.float32, B=2, T=8, H=8)[:3], mesh_of(AxisType.Explicit)
    both = np.stack([tensors[mapped], -tensors[mapped]])

    @jax.jit
    def program(both, *fixed):
        return jax.vmap(lambda x: jflash.attention(*fixed[:mapped], x, *fixed[mapped + 1 :]))(both)

    want = np.asarray(program(both, *tensors))
    specs = P("data"), *[of_the_rest] * 3
    placed = jax.device_put((both, *tensors), tuple(NamedSharding(mesh, x) for x in specs))
    with jax.set_mesh(mesh):
        assert_close(np.asarray(program(*placed)), want, jnp.float32)
