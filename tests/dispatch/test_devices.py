"""The back end follows the device that a program is lowered for, and not JAX's default."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import (
    AbstractDevice,
    AbstractMesh,
    AxisType,
    Mesh,
    NamedSharding,
    use_abstract_mesh,
)

import jflash
from jflash import sparse
from jflash._backends import xla
from jflash._backends.base import Device
from jflash._dispatch import choose, devices, per_device
from jflash._jax import target
from jflash._selfcheck.timing import forward_and_backward
from tests.support import h200
from tests.support.h200 import cards
from tests.support.meshes import BY_BATCH_AND_HEAD, collectives, mesh_of
from tests.support.oracle import assert_accurate, assert_close, draw, with_gradients

A100 = h200.DESCRIPTION.replace("H200", "A100").replace("major: 9", "major: 8")
A100 = A100.replace("feature_extension: ACCELERATED_FEATURES", "")
BOTH_PASSES = forward_and_backward(jflash.attention)
PATTERN = sparse.BSR.fromdense(np.tri(32, dtype=np.float32), 16)


@pytest.fixture(autouse=True)
def not_warned_yet(monkeypatch):
    monkeypatch.setattr(choose, "_warned_about", set())


@pytest.fixture
def served(monkeypatch):
    """The back ends that calls are lowered to. XLA's code stands in for each."""
    found = []

    def recording(name):
        def run(backend, *arguments):
            found.append((backend.name, backend.device.platform, backend.device.capability))
            return usual(backend if backend.name == "xla" else xla.Xla(backend.device), *arguments)

        usual = getattr(per_device, name)
        monkeypatch.setattr(per_device, name, run)

    jax.clear_caches()
    recording("forward"), recording("backward")
    yield found
    jax.clear_caches()


@pytest.fixture
def with_gpus(monkeypatch):
    """Makes this a machine with these GPUs."""

    def have(*gpus):
        monkeypatch.setattr(target, "devices_of", lambda x: gpus if x == "cuda" else ())

    with jax.default_device(jax.devices("cpu")[0]):
        have()
        yield have


def on(device):
    """A sharding without a mesh, which would name the model."""
    make = getattr(jax.sharding, "make_single_device_sharding", None)
    return (make or jax.sharding.SingleDeviceSharding)(device)


def like(dtype=jnp.bfloat16, sharding=None, T=128):
    return [jax.ShapeDtypeStruct((2, T, 2, 64), dtype, sharding=sharding)] * 4


def for_cuda(function, *arrays):
    return jax.jit(function).trace(*arrays).lower(lowering_platforms=("cuda",))


@pytest.mark.needs("mosaic compiler", "triton compiler")
def test_arrays_on_a_gpu_while_the_default_is_the_cpu(with_gpus, served):
    function, there = jax.jit(BOTH_PASSES), on(cards()[0])
    for dtype, sharding in ((jnp.bfloat16, there), (jnp.float32, there), (jnp.bfloat16, None)):
        function.lower(*like(dtype, sharding))
    assert (
        served[::2]
        == served[1::2]
        == [("hopper", "gpu", 90), ("triton", "gpu", 90), ("xla", "cpu", 0)]
    )
    assert jflash.explain(*like(sharding=there)[:3]).implementation == "hopper"


@pytest.mark.needs("mosaic compiler", "triton compiler")
def test_a_named_back_end_waits_for_the_device(with_gpus, served):
    function = jax.jit(functools.partial(jflash.attention, implementation="hopper"))
    function.lower(*like(sharding=on(cards()[0]))[:3])
    assert served == [("hopper", "gpu", 90)]
    with pytest.raises(ValueError, match=r"implementation='hopper' cannot serve.*not cpu"):
        function.lower(*like()[:3])


@pytest.mark.filterwarnings("error")
def test_arrays_on_the_cpu_while_the_default_is_a_gpu(monkeypatch, served):
    gpu = types.SimpleNamespace(platform="gpu", device_kind="Tesla T4", compute_capability="7.5")
    monkeypatch.setattr(devices, "get_default_device", lambda: gpu)
    jax.jit(BOTH_PASSES).lower(*like(sharding=on(jax.devices("cpu")[0])))
    assert served == [("xla", "cpu", 0)] * 2


@pytest.mark.needs("mosaic compiler", "triton compiler")
def test_cards_of_two_kinds(with_gpus, served):
    with_gpus(new := cards(2)[0], old := cards(2, A100)[1])
    function = jax.jit(BOTH_PASSES)
    for card in (new, old):
        function.lower(*like(sharding=on(card)))
    assert served[::2] == served[1::2] == [("hopper", "gpu", 90), ("triton", "gpu", 80)]
    with pytest.raises(ValueError, match="may run on NVIDIA A100 and NVIDIA H200"):
        for_cuda(BOTH_PASSES, *like())


@pytest.mark.needs("mosaic compiler", "triton compiler")
@pytest.mark.parametrize("name", [None, "hopper", "triton"])
def test_one_program_on_cards_of_two_kinds(name, monkeypatch):
    gpus = cards()[0], cards(1, A100)[0]
    first = Mesh(gpus[:1], "x").abstract_mesh.abstract_device
    device = devices.device_of(target.Target("cuda", 2, gpus, gpus, first))
    monkeypatch.setattr(devices, "device_of", lambda _: device)
    with pytest.raises(ValueError, match="Put it on GPUs of one kind"):
        jflash.explain(*like()[:3], implementation=name)


def test_a_client_with_cards_of_two_kinds_tells_the_programs_own(with_gpus, monkeypatch):
    """Without being asked, JAX would reuse the first card's lowering for the second."""
    seen, cpus = [], jax.devices("cpu")
    with_gpus(*(types.SimpleNamespace(device_kind=kind) for kind in ("one", "another")))

    def recording(target):
        seen.append(target.assigned)
        return Device("cpu", "cpu")

    monkeypatch.setattr(devices, "device_of", recording)
    function = jax.jit(jflash.attention)
    for device in cpus[:2]:
        function.lower(*like(sharding=on(device))[:3])
    mesh = Mesh(cpus[2:], "x")
    mapped = jax.shard_map(jflash.attention, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    jax.jit(mapped).lower(*like(sharding=NamedSharding(mesh, jax.P("x")))[:3])
    assert seen == [(cpus[0],), (cpus[1],), tuple(cpus[2:])]


@pytest.mark.needs("mosaic compiler", "triton compiler")
def test_an_export_takes_the_gpu_of_the_machine(with_gpus, served):
    with_gpus(*cards())
    export.export(jax.jit(BOTH_PASSES), platforms=["cpu", "cuda"])(*like())
    assert set(served) == {("hopper", "gpu", 90), ("xla", "cpu", 0)}


@pytest.mark.needs("mosaic", "triton package")
def test_without_a_gpu_the_card_must_be_named(with_gpus, served):
    for lower in (for_cuda, lambda f, *x: export.export(jax.jit(f), platforms=["cuda"])(*x)):
        with pytest.raises(ValueError, match=r"cannot tell which GPU.*without a GPU.*AbstractMesh"):
            lower(BOTH_PASSES, *like())
    with pytest.raises(ValueError, match="cannot tell which GPU"):
        for_cuda(sparse.bsr_softmax, PATTERN)
    model = AbstractDevice(device_kind="NVIDIA A10G", num_cores=80, platform="gpu")
    with use_abstract_mesh(AbstractMesh((1,), ("x",), abstract_device=model)):
        for_cuda(jflash.attention, *like()[:3])
    for name in ("hopper", "xla"):
        for_cuda(functools.partial(jflash.attention, implementation=name), *like()[:3])
    assert served == [("triton", "gpu", 86), ("hopper", "gpu", 90), ("xla", "gpu", 0)]


def test_what_only_xla_serves_needs_no_card_and_warns(with_gpus, served):
    with pytest.warns(UserWarning, match="slow XLA back end") as caught:
        export.export(jax.jit(BOTH_PASSES), platforms=["cuda"])(*like(jnp.float32))
    assert [x.filename for x in caught] == [__file__]
    assert {x[:2] for x in served} == {("xla", "gpu")}
    with pytest.warns(UserWarning, match="slow XLA back end, as triton cannot serve"):
        export.export(jax.jit(sparse.bsr_softmax), platforms=["cuda"])(PATTERN)


def test_higher_derivatives_follow_the_device_too(with_gpus, served):
    attend = functools.partial(jflash.attention, implementation="xla", forward_mode=True)
    second = jax.grad(lambda x: jax.jvp(lambda x: attend(x, x, x), [x], [x])[1].sum())
    for_cuda(second, like(jnp.float32, T=16)[0])
    assert {x[:2] for x in served} == {("xla", "gpu")}


@pytest.mark.needs("mosaic compiler", "triton compiler")
@pytest.mark.parametrize("how", ["explicit", "auto", "symbolic"])
def test_an_export_of_the_hopper_kernels_compiles_for_four_gpus(how):
    kind = AxisType.Auto if how == "auto" else AxisType.Explicit
    sharding = NamedSharding(mesh_of(kind, devices=cards(4)), BY_BATCH_AND_HEAD)
    x = given = like(sharding=sharding)[0]
    if how == "symbolic":
        given = x.update(shape=export.symbolic_shape("2 * b, 128, 2, 64"))
    program = export.export(jax.jit(jflash.attention), platforms=["cuda"])(*[given] * 3)
    compiled = jax.jit(program.call).lower(x, x, x).compile()
    assert "jflash_forward" in compiled.as_text()
    assert not collectives(compiled)


@pytest.fixture
def gpu():
    return jax.devices()[0]


@pytest.mark.needs("gpu")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_on_a_gpu_that_is_not_the_default(dtype, gpu):
    inputs = draw(dtype, T=300, H=64)
    attend = functools.partial(jflash.attention, is_causal=True, return_residual=True)
    placed = jax.device_put(inputs, gpu)
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(functools.partial(with_gradients, attend)).lower(placed).compile()
        results = compiled(placed)
    assert "mosaic_gpu" in compiled.as_text() or "triton_kernel_call" in compiled.as_text()
    assert_accurate(results, inputs, is_causal=True)


@pytest.mark.needs("gpu")
@pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")
def test_on_a_gpu_from_an_export_for_two_platforms(gpu):
    if jax.__version_info__ < (0, 12):
        pytest.skip("older releases export Mosaic GPU kernels for one platform only")
    inputs, function = draw(jnp.bfloat16, T=300, H=64)[:4], jax.jit(BOTH_PASSES)
    program = export.export(function, platforms=["cpu", "cuda"])(*inputs)
    for device in (gpu, jax.devices("cpu")[0]):
        assert_close(program.call(*jax.device_put(inputs, device)), function(*inputs), jnp.bfloat16)
