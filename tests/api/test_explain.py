"""`explain`, and the tiles that it counts."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash import masks
from jflash._backends.base import Device
from jflash._dispatch import devices
from tests.support import h200
from tests.support.hopper.kernels import kernels
from tests.support.with_reference import chance, runs


def explain(implementation, B=2, **options):
    x = jax.ShapeDtypeStruct((B, 8192, 4, 128), jnp.bfloat16)
    return jflash.explain(x, x, x, implementation=implementation, **options)


def test_explain_counts_tiles(implementation):
    dense = explain(implementation)
    assert (dense.implementation, dense.rejected) == (implementation, {})
    assert dense.tiles_visited == dense.tiles_total
    side = int((dense.tiles_total / 8) ** 0.5)
    assert explain(implementation, is_causal=True).tiles_visited == 8 * side * (side + 1) // 2
    assert explain(implementation, local_window_size=0).tiles_visited == 8 * side
    later = {"mask": jflash.masks.FromFunction(lambda b, n, i, j: (b > 9) & (n > 19))}
    shard = explain(implementation, **later, batch_offset=10, head_offset=20)
    assert shard.tiles_visited == shard.tiles_total
    half = explain(implementation, key_value_seq_lengths=jnp.array([4096, 4096]))
    assert 2 * half.tiles_visited == half.tiles_total
    assert f"tiles visited: {half.tiles_visited:,} of {half.tiles_total:,}" in str(half)
    assert explain(implementation, B=0).tiles_total == 0


def test_explain_counts_the_tiles_of_each_row_and_head(implementation):
    total, layout = explain(implementation).tiles_total, chance(0.3, 2, 4, 8, 8)
    report = explain(implementation, mask=masks.Blocks(layout, 1024))
    if jax.default_backend() == "gpu" and implementation == "xla":
        layout = layout.any((0, 1))  # There they share a walk.
    assert report.tiles_visited == total * layout.mean()
    ids = runs((0, 4096, 1, 4096), (1, 4096, 0, 4096))
    assert 2 * explain(implementation, segment_ids=ids).tiles_visited == total
    key = jax.random.key(0)
    never = masks.FromFunction(lambda b, n, i, j: jax.random.uniform(key) > 1)
    assert explain(implementation, mask=never).tiles_visited == 0
    reports = []
    jax.jit(lambda: reports.append(explain(implementation, segment_ids=ids)))()
    assert 2 * reports[0].tiles_visited == total


def test_explain_under_jit(implementation):
    reports = []
    jax.jit(lambda n: reports.append(explain(implementation, query_seq_lengths=n)))(np.ones(2, int))
    assert reports[0].tiles_visited is None
    assert reports[0].tiles_total == explain(implementation).tiles_total


@pytest.mark.needs("mosaic")
@pytest.mark.parametrize(("H", "keys"), [(4, 128), (36, 128), (100, 64)])
def test_explain_counts_the_tiles_of_heads_that_a_gpu_pads(H, keys):
    query, key = (jax.ShapeDtypeStruct((2, T, 8, H), jnp.bfloat16) for T in (1, 1024))
    report = jflash.explain(query, key, key, key_value_seq_lengths=[1024, 512], device="H100")
    assert report.implementation == "hopper"
    assert report.tiles_visited == 8 * (1024 + 512) // keys
    assert report.tiles_total == 8 * (1024 + 1024) // keys


@pytest.mark.parametrize(
    ("name", "capability", "cores"),
    [
        ("h100", 90, 132),
        ("NVIDIA H100 80GB HBM3", 90, 132),
        ("NVIDIA H100 PCIe", 90, 114),
        ("H200", 90, 132),
        ("NVIDIA A100-SXM4-80GB", 80, 108),
        ("a10g", 86, 80),
        ("A6000", 86, 84),
        ("L4", 89, 58),
        ("NVIDIA L40S", 89, 142),
        ("rtx_4090", 89, 128),
        ("RTX4090", 89, 128),
        ("NVIDIA GeForce RTX 4070 Ti", 89, 132),
        ("B200", 100, 148),
        ("5090", 120, 170),
        ("Tesla T4", 0, 40),
    ],
)
def test_names_of_cards(name, capability, cores):
    assert devices.parse_device(name) == Device("gpu", name, capability, cores, True)


def test_each_listed_card_has_its_back_end():
    hopper = "hopper" if jax.__version_info__ >= (0, 11, 2) else "triton"
    wanted = dict.fromkeys(["H20", "H100", "H100 PCIe", "H200", "GH200"], hopper)
    wanted |= dict.fromkeys(["T4", "V100", "cpu", "TPU v5 lite"], "xla")
    for name in {*devices._CORES, *wanted}:
        assert explain(None, B=0, device=name).implementation == wanted.get(name, "triton"), name
    with pytest.raises(ValueError, match=r"'hopper' cannot serve.*not A100"):
        explain("hopper", device="A100")


def test_a_device_of_jax():
    assert explain(None, device=jax.devices()[0]) == explain(None)
    assert explain(None, device=jax.devices("cpu")[0]) == explain(None, device="cpu")


def test_an_unknown_device():
    for name in ("H1000", "gpu", ""):
        with pytest.raises(ValueError, match=f"device must be.*A100.*RTX 4090.*got '{name}'"):
            explain(None, device=name)
    with pytest.raises(TypeError, match="device must be"):
        explain(None, device=0)


@pytest.mark.needs("mosaic")
def test_a_named_card_needs_no_compiler():
    program = """
import sys
sys.modules.update(dict.fromkeys(["absl", "triton", "jax_triton", "jax.experimental.pallas"]))
import jax, jflash
query, key = (jax.ShapeDtypeStruct(x, "bfloat16") for x in ((1, 1, 8, 64), (1, 8192, 2, 64)))
print(*(jflash.explain(query, key, key, device=x) for x in ("H100", "L4")), sep="\\n")
"""
    lines = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    assert lines[:4] == [
        "implementation: hopper",
        "tile shape: 8 rows by 128 keys",
        "GQA packing: 4 heads",
        "splitting of the keys: stream-K",
    ]
    assert {"implementation: triton", "splitting of the keys: long rows"} < set(lines)


#: (B, T, S, N, K, H), and options.
LAUNCHES = {
    "prefill": ((4, 2048, 2048, 16, 4, 128), {"is_causal": True}),
    "small_heads": ((4, 1500, 1500, 16, 16, 36), {}),
    "booleans": ((4, 256, 200, 16, 16, 64), {"mask": chance(0.5, 256, 200)}),
    "few_long_rows": ((1, 256, 32768, 2, 2, 64), {}),
    "decoding": ((2, 1, 8192, 8, 2, 128), {"key_value_seq_lengths": [8192, 99]}),
    "drafts": ((2, 8, 8192, 8, 1, 64), {"batch_invariant": True}),
}


def launch_of(name):
    (B, T, S, N, K, H), options = LAUNCHES[name]
    shapes = (B, T, N, H), (B, S, K, H), (B, S, K, H)
    arrays = [jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in shapes]
    return functools.partial(jflash.attention, **options), arrays, options


@pytest.mark.needs("mosaic compiler")
@pytest.mark.parametrize("name", LAUNCHES)
def test_the_report_is_that_of_hoppers_kernel(name, monkeypatch):
    from jflash._backends.hopper import forward, narrow

    launched = []

    def launch(kernel, roles, inputs, outputs, shared, **options):
        launched.append((inputs, shared))
        return usual(kernel, roles, inputs, outputs, shared, **options)

    usual = forward.launch
    for module in (forward, narrow):
        monkeypatch.setattr(module, "launch", launch)
    h200.forget_kernels()
    function, arrays, options = launch_of(name)
    found = kernels(h200.lower(jax.jit(function), arrays).compile())
    report = jflash.explain(*arrays, **options, device="H200")
    assert report == jflash.explain(*arrays, **options, device=h200.cards()[0])

    ((inputs, shared),) = launched
    is_narrow = found == ["narrow"]
    rows = (inputs.rows if is_narrow else inputs.epilogue.rows).rows
    keys = (shared.keys if is_narrow else shared.keys.whole).data.shape[2]
    assert (report.tile_shape, report.packed_heads) == ((rows.height, keys), rows.heads)
    assert (report.splitting is not None) == ("combine" in found or is_narrow)


@pytest.mark.needs("triton compiler")
@pytest.mark.parametrize("name", LAUNCHES)
def test_the_report_is_that_of_tritons_kernel(name, kernels_of, monkeypatch):
    from jflash._backends.triton import forward

    launched = []

    def call(*arguments, **constants):
        launched.append(constants)
        return usual(*arguments, **constants)

    usual = forward.call
    monkeypatch.setattr(forward, "call", call)
    function, arrays, options = launch_of(name)
    found = [x.name for x in kernels_of(86, function, *arrays)]
    report = jflash.explain(*arrays, **options, device="A10G")

    (constants,) = launched
    plan, rows = constants["plan"], constants["forward"].rows
    assert report.tile_shape == (plan.rows, plan.columns)
    assert report.packed_heads == (rows.heads if rows else 1)
    assert (report.splitting is not None) == any("combine" in x for x in found)


def test_the_report_is_that_of_xlas_product():
    function, arrays, options = launch_of("prefill")
    report = jflash.explain(*arrays, **options, device="cpu")
    with jax.default_device(jax.devices("cpu")[0]):
        program = jax.jit(function).lower(*arrays).as_text()
    assert (report.packed_heads, report.splitting) == (4, None)
    assert "x{}x{}xf32>".format(*report.tile_shape) in program


@pytest.mark.parametrize(("block", "route"), [(1, "by query"), (64, "by key")])
def test_a_selection_that_is_gathered(block, route):
    query, key = (jax.ShapeDtypeStruct((1, 32768, N, 128), jnp.bfloat16) for N in (16, 1))
    mask = masks.Selected(jax.ShapeDtypeStruct((32768, 16), jnp.int32), (1, block))
    report = jflash.explain(query, key, key, mask=mask, device="A100")
    assert (report.gathering, report.tile_shape, report.packed_heads) == (route, None, 16)
    assert f"gathering: {route}" in str(report)
