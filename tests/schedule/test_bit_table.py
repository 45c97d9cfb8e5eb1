"""Boolean matrices and mask functions are evaluated once, into a table that all kernels share."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jflash
from jflash import _masks, masks
from jflash._api.call import parse
from jflash._api.serve import as_problem
from jflash._dispatch import evaluation
from jflash._schedule.conditions import Rows, pack_bits
from jflash._schedule.walks import FULL, MASKED, SKIPPED, TileShape, by_key, by_query
from tests.support.meshes import BY_BATCH_AND_HEAD, collectives, mesh_of
from tests.support.oracle import assert_accurate, assert_close, check, draw, with_gradients
from tests.support.with_reference import array, chance, function

T, S = 330, 601


def pattern():
    """With empty, full and mixed tiles, [2, 1, T, S]."""
    seen = chance(0.5, 2, 1, T, S)
    seen[0, :, :128, :256] = seen[1, :, 256:, 512:] = True
    seen[0, :, 128:, 256:] = seen[1, :, :256, :384] = False
    return seen


def with_tables(B, N, **options):
    query, key = jnp.zeros((B, T, N, 1)), jnp.zeros((B, S, N, 1))
    return evaluation.with_tables(as_problem(parse(query, key, key, options)))


def in_tiles(x, height, width, filler):
    spare = (0, 0), (0, -x.shape[1] % height), (0, -x.shape[2] % width)
    x = np.pad(x, spare, constant_values=filler)
    return x.reshape(len(x), -1, height, x.shape[2] // width, width)


@pytest.mark.parametrize(
    "tile",
    [
        TileShape(192, 128),
        TileShape(64, 32),
        TileShape(16, 32, word_bits=8),
        TileShape(83, 201),
        TileShape(260, 512),
    ],
    ids=str,
)
@pytest.mark.parametrize("by", [by_query, by_key])
def test_each_kernel_gets_its_bits_and_its_kinds_of_tile(by, tile):
    seen = pattern()[:, 0] if by is by_query else pattern()[:, 0].mT
    height, width = tile[:2] if by is by_query else tile[1::-1]
    count, columns = seen.shape[1], -(-seen.shape[2] // width)

    @jax.jit
    def found(mask):
        schedule = by(with_tables(2, 1, mask=mask), tile)
        rows = Rows(*jnp.ix_(jnp.arange(2), jnp.arange(1), jnp.arange(count)))
        tiles = lax.map(lambda at: schedule.sees(rows, at, width), jnp.arange(columns))
        return jnp.concatenate(list(tiles), 3), schedule.kinds(columns), schedule.rest

    shown, kinds, bits = found(pattern())
    np.testing.assert_array_equal(shown[:, 0, :, : seen.shape[2]], seen)
    assert not shown[..., seen.shape[2] :].any()
    np.testing.assert_array_equal(
        kinds[:, 0] != SKIPPED, in_tiles(seen, height, width, False).any((2, 4))
    )
    np.testing.assert_array_equal(
        np.isin(kinds[:, 0], [MASKED, FULL]), in_tiles(seen, height, width, True).all((2, 4))
    )
    if width <= 256:
        want = pack_bits(jnp.asarray(seen), width, bits.bits)
        np.testing.assert_array_equal(bits.words[:, 0, :count], want, strict=True)


@pytest.mark.parametrize(
    ("rule", "shape"),
    [
        (lambda b, n, i, j: (i + j) % 3 > 0, (1, 1)),
        (lambda b, n, i, j: (i + j) % 3 > b, (2, 1)),
        (lambda b, n, i, j: (i + j) % 3 > n, (1, 3)),
    ],
)
def test_a_table_has_only_the_axes_that_its_mask_varies_in(rule, shape):
    options = {"mask": ~masks.FromFunction(rule), "key_value_seq_lengths": np.array([5, 9])}
    problem = jax.eval_shape(lambda: with_tables(2, 3, **options))
    (table,) = _masks.atoms(problem.visibility.mask)
    assert table.words.shape == (*shape, T, 24)


def test_selected_blocks_need_no_table_of_all_scores():
    selected = masks.Selected(np.zeros((1, 1, T, 2), np.int32), 1)
    mask = selected & masks.FromFunction(lambda b, n, i, j: j <= i)
    problem = jax.eval_shape(lambda: with_tables(1, 1, mask=mask))
    assert [type(x) for x in problem.visibility.mask.parts] == [masks.Selected, masks.FromFunction]


def test_in_row_tiles():
    """Latents and batch-invariant calls have them. A latent's are wider than a group."""
    query, key, *_ = draw(jnp.float32, T=100, S=700, K=1)
    attend = functools.partial(jflash.attention, mask=chance(0.3, 100, 700), implementation="xla")
    want = attend(query, key, key[..., :16])
    assert_close(attend(query, key, None, value_size=16), want, jnp.float32)
    assert_close(attend(query, key, key[..., :16], batch_invariant=True), want, jnp.float32)


def test_in_strips_and_with_an_offset_for_each_row(implementation, dtype, monkeypatch):
    monkeypatch.setattr(evaluation, "SCORES_AT_ONCE", 7000)
    monkeypatch.setattr(evaluation, "FUSED_AT_ONCE", 7000)
    mask = function(lambda b, n, i, j: (i - j) % 7 > n) & array(chance(0.3, 1, 1, 131, 270))
    options = {"mask": mask, "query_offset": np.array([3, 90], np.int32), "is_causal": True}
    check(draw(dtype, B=2, T=131, S=270), implementation, **options)


def counting_mask():
    """A mask, and a list that gets the number of scores of each of its evaluations."""
    counts = []

    def on_host(i, j):
        counts.append(np.broadcast(i, j).size)
        return (i - j) % 3 == 0

    def rule(b, n, i, j):
        result = jax.ShapeDtypeStruct((), bool)
        return jax.pure_callback(on_host, result, i, j, vmap_method="expand_dims")

    return masks.FromFunction(rule), counts


def layers(attend, x, count=3):
    return lax.scan(lambda x, _: (x + attend(x, x, x), None), x, length=count)[0].sum()


@pytest.mark.parametrize("program", ["a call", "scanned layers", "vmap"])
def test_a_gradient_evaluates_it_once(program):
    mask, counts = counting_mask()
    attend = functools.partial(jflash.attention, mask=mask, is_causal=True, implementation="xla")
    losses = {
        "a call": lambda x: attend(x, x, x).sum(),
        "scanned layers": functools.partial(layers, attend),
        "vmap": lambda x: jax.vmap(attend)(x, x, x).sum(),
    }
    x = draw(jnp.float32, B=2, T=40).query
    jax.block_until_ready(jax.jit(jax.grad(losses[program]))(x))
    assert sum(counts) == 40 * 40


def test_scanned_layers_keep_one_table():
    def loss(x, mask):
        return layers(functools.partial(jflash.attention, mask=mask), x, count=5)

    x = draw(jnp.float32, T=40).query
    program = str(jax.make_jaxpr(jax.grad(loss))(x, chance(0.5, 40, 40)))
    assert set(re.findall(r"u32\[([\d,]+)\]", program)) == {"1,1,40,8"}


def test_unrolled_layers_share_the_evaluation():
    mask = masks.FromFunction(lambda b, n, i, j: lax.clz(i ^ j) > 27)

    def evaluations(count):
        def model(x):
            for _ in range(count):
                x = jflash.attention(x, x, x, mask=mask)
            return x

        text = jax.jit(model).lower(draw(jnp.float32, T=40).query).compile().as_text()
        return text.count("count-leading-zeros(")

    assert evaluations(3) == evaluations(1) > 0


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_each_device_evaluates_its_own_rows_and_heads(kind):
    mesh = mesh_of(kind, (2, 2), jax.devices("cpu"))
    mask = function(lambda b, n, i, j: (i + j * n) % 5 > b)
    inputs = draw(jnp.float32, B=2, T=40, N=4, K=2)
    sharded = jax.device_put(inputs, NamedSharding(mesh, BY_BATCH_AND_HEAD))
    attend = functools.partial(jflash.attention, mask=mask.mask, return_residual=True)
    compiled = jax.jit(functools.partial(with_gradients, attend)).lower(sharded).compile()
    assert_accurate(compiled(sharded), inputs, mask=mask)
    assert not collectives(compiled)
    assert "u32[2,4,40,8]" not in compiled.as_text()


def test_inside_shard_map_and_with_a_symbolic_batch():
    x = draw(jnp.float32, B=4, T=40).query
    seen = chance(0.5, 4, 1, 40, 40)

    def attend(x, seen):
        mask = masks.FromFunction(lambda b, n, i, j: (i + j) % 3 > 0) & seen
        return jflash.attention(x, x, x, mask=mask, implementation="xla")

    want = attend(x, seen)
    mesh = mesh_of(AxisType.Auto, (2, 2), jax.devices("cpu"))
    mapped = jax.shard_map(attend, mesh=mesh, in_specs=P("data"), out_specs=P("data"))
    assert_close(jax.jit(mapped)(x, seen), want, jnp.float32)
    shapes = jax.export.symbolic_args_specs((x, seen), ("b, ...", "b, ..."))
    assert_close(jax.export.export(jax.jit(attend))(*shapes).call(x, seen), want, jnp.float32)
