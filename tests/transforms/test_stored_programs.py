"""Sharded programs in JAX's persistent cache, in `jax.export`, and as serialised executables."""

import functools
import json
import os
import pathlib
import re
import subprocess
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.experimental import serialize_executable
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jflash
from jflash import masks, sparse
from jflash._backends.base import Device
from jflash._dispatch import devices
from jflash._jax import fingerprint, partitioning
from tests.support.meshes import BY_BATCH_AND_HEAD, collectives, mesh_of
from tests.support.oracle import assert_close, draw
from tests.support.sharded_calls import LENGTHS, everything

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


def test_another_process_finds_each_program_and_no_other(tmp_path):
    def run(seed):
        command = [sys.executable, "-m", "tests.support.cached_process", tmp_path]
        root, variables = pathlib.Path(__file__).parents[2], os.environ | {"PYTHONHASHSEED": seed}
        return json.loads(subprocess.check_output(command, cwd=root, env=variables))

    first, second = run("1"), run("2")
    for found, hits in ((first, False), (second, True)):
        for place, calls in found.items():
            for name, (is_hit, out) in calls.items():
                assert is_hit == hits, (place, name)
                np.testing.assert_allclose(out, first["one"][name][1], atol=1e-5)


def fingerprints(function, dtype=jnp.float32):
    sharding = NamedSharding(mesh_of(), P("data"))
    x = jax.ShapeDtypeStruct((2, 16, 2, 8), dtype, sharding=sharding)
    text = jax.jit(function).lower(x).as_text()
    calls = re.findall(r"@CustomSPMDPartitioning.*", text)
    return tuple(re.search(r'jflash_fingerprint = "(\w+)"', call)[1] for call in calls)


def attending(**options):
    return lambda x: jflash.attention(x, x, x, **options)


def test_all_that_changes_a_kernel_changes_its_fingerprint():
    def scaled(factor):
        return {"score_mod": lambda s, *_: s * factor}

    def dropping(rate):
        return {"dropout_rate": rate, "dropout_key": jax.random.key(0)}

    options = [
        {},
        {"is_causal": True},
        {"local_window_size": 3},
        {"local_window_size": 4},
        {"mask": masks.FromFunction(lambda b, n, i, j: i > j)},
        {"mask": masks.FromFunction(lambda b, n, i, j: i < j)},
        {"scale": 0.5},
        {"precision": "default"},
        {"reproducible": True},
        scaled(1.0),
        scaled(1 + 2.0**-23),
        dropping(0.25),
        dropping(0.5),
    ]
    found = [fingerprints(attending(**each)) for each in options]
    # A mask function is evaluated in a kernel of its own.
    assert [len(each) for each in found] == [1 + ("mask" in each) for each in options]
    assert len(set(found)) == len(options)


def test_so_does_a_derivative_of_the_users_own():
    def gradient(slope):
        steep = jax.custom_jvp(lambda x: x)
        steep.defjvp(lambda xs, ts: (xs[0], slope * ts[0]))
        return jax.grad(lambda x: attending(score_mod=lambda s, *_: steep(s))(x).sum())

    assert fingerprints(gradient(2))[1] != fingerprints(gradient(3))[1]


@pytest.mark.parametrize("path", ["__init__.py", "_backends/hopper/forward_kernel.py"])
def test_so_does_any_source_file(path, monkeypatch):
    edited = pathlib.Path(jflash.__file__).parent / path
    usual = pathlib.Path.read_bytes
    before = fingerprint._installation.__wrapped__()
    monkeypatch.setattr(pathlib.Path, "read_bytes", lambda x: usual(x) + b"#" * (x == edited))
    assert fingerprint._installation.__wrapped__() != before


def test_so_do_the_back_end_and_the_card(monkeypatch):
    monkeypatch.setattr("jflash._backends.triton.missing_package", lambda: None)
    found = set()
    for capability, name in ((80, "triton"), (86, "triton"), (86, "xla")):
        device = Device("gpu", "any", capability, 80)
        monkeypatch.setattr(devices, "device_of", lambda _, device=device: device)
        found.add(fingerprints(attending(implementation=name)))
    assert len(found) == 3


def test_so_do_the_sparse_kernels():
    def softmax(is_causal):
        operation = jflash.compat.triton_ops.softmax(np.ones((1, 4, 4), bool), 2)
        return lambda x: operation(x[..., :2], is_causal=is_causal)

    assert fingerprints(softmax(False)) != fingerprints(softmax(True))


MESHES = {
    "auto": (AUTO, AUTO),
    "explicit": (EXPLICIT, EXPLICIT),
    "mixed": (EXPLICIT, AUTO),
}
INPUTS = draw(jnp.float32, B=4, T=70, N=4, K=2)


@functools.cache
def on_one_device():
    return jax.jit(everything)(*jax.device_put((INPUTS, LENGTHS), jax.devices("cpu")[0]))


def shardings(mesh):
    return NamedSharding(mesh, BY_BATCH_AND_HEAD), NamedSharding(mesh, P("data"))


def placed(kinds):
    mesh = Mesh(mesh_of().devices, ("data", "model"), axis_types=MESHES[kinds])
    return jax.device_put((INPUTS, LENGTHS), shardings(mesh))


@pytest.mark.parametrize("kinds", MESHES)
def test_an_executable_is_serialised(kinds):
    arrays = placed(kinds)
    compiled = jax.jit(everything).lower(*arrays).compile()
    assert not collectives(compiled)
    stored, devices = serialize_executable.serialize(compiled), jax.devices("cpu")
    loaded = serialize_executable.deserialize_and_load(*stored, "cpu", devices)
    assert_close(loaded(*arrays), on_one_device(), jnp.float32)


def flat(*leaves):
    return everything(type(INPUTS)(*leaves[:-1]), leaves[-1])


@pytest.mark.parametrize("how", [*MESHES, "abstract mesh", "in_shardings"])
def test_a_program_is_exported(how):
    arrays = given = jax.tree.leaves(placed(how if how in MESHES else "auto"))
    function = jax.jit(flat)
    if how == "abstract mesh":
        mesh = AbstractMesh((2, 2), ("data", "model"), (AUTO, AUTO))
        given = [
            jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, x.sharding.spec))
            for x in arrays
        ]
    if how == "in_shardings":
        function, given = (
            jax.jit(flat, in_shardings=[x.sharding for x in arrays]),
            [*INPUTS, LENGTHS],
        )
    program = export.export(function, platforms=["cpu"])(*given)
    compiled = jax.jit(program.call).lower(*arrays).compile()
    assert_close(compiled(*arrays), on_one_device(), jnp.float32)
    assert not collectives(compiled)


def test_a_sparse_program_is_exported():
    pattern = sparse.BSR.fromdense(np.tri(16, dtype=np.float32), 8)
    function = jax.jit(jax.grad(lambda x: jnp.sin(sparse.bsr_dense_mm(pattern, x)).sum()))
    x = jax.device_put(INPUTS.query[:, :16, 0], NamedSharding(mesh_of(), P(("data", "model"))))
    compiled = jax.jit(export.export(function, platforms=["cpu"])(x).call).lower(x).compile()
    assert_close(compiled(x), function(x), jnp.float32)
    assert not collectives(compiled)


def test_an_exported_program_with_another_sharding_than_the_usual_one():
    function = jax.jit(attending(is_causal=True))
    x = jax.device_put(INPUTS.query, NamedSharding(mesh_of(), P("model", "data")))
    assert_close(export.export(function, platforms=["cpu"])(x).call(x), function(x), jnp.float32)


def test_float64_in_a_part_of_a_sharded_program():
    def function(x):
        with jax.enable_x64():
            return attending()(x.astype(jnp.float64)).astype(x.dtype)

    x = jax.device_put(INPUTS.query, NamedSharding(mesh_of(), BY_BATCH_AND_HEAD))
    assert_close(jax.jit(function)(x), attending()(x), jnp.float32)


def test_a_sharded_mask_that_calls_python():
    def causal(b, n, i, j):
        answer = jax.ShapeDtypeStruct((), bool)
        return jax.pure_callback(np.less_equal, answer, j, i, vmap_method="broadcast_all")

    x = jax.device_put(INPUTS.query, NamedSharding(mesh_of(), BY_BATCH_AND_HEAD))
    got = jax.jit(attending(mask=jflash.masks.FromFunction(causal)))(x)
    assert_close(got, attending(is_causal=True)(x), jnp.float32)


def test_shardings_that_only_jit_is_told():
    function = jax.jit(everything, in_shardings=shardings(mesh_of()))
    compiled = function.lower(INPUTS, LENGTHS).compile()
    assert_close(compiled(INPUTS, LENGTHS), on_one_device(), jnp.float32)
    assert not collectives(compiled)


@pytest.mark.parametrize("shape", [(2, 3), (3, 2), (6, 4), (5, 1)], ids=str)
def test_shares_are_found_on_any_number_of_devices(shape):
    """The sharding stands in for one on more devices than the tests have."""

    class Sharding:
        num_devices = np.prod(shape)

        def devices_indices_map(self, _):
            places = enumerate(np.ndindex(shape))
            return {
                n: (slice(7 * j, None), slice(None), slice(7 * i, None)) for n, (i, j) in places
            }

    array = types.SimpleNamespace(sharding=Sharding(), shape=(120, 5, 120), ndim=3)
    sizes, (offered,) = partitioning._parts([array])
    grid = dict(zip(partitioning._part_names(sizes), np.indices(sizes), strict=True))
    for names, want in zip(offered[::-2], np.indices(shape), strict=True):
        share = functools.reduce(lambda at, x: at * (grid[x].max() + 1) + grid[x], names, 0)
        assert np.all(np.ravel(share) == want.ravel())
