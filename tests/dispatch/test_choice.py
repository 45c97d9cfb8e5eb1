"""Which back end serves a call, and what the user is told."""

import functools
import importlib.metadata
import types
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export
from jax.sharding import AbstractDevice, AbstractMesh, use_abstract_mesh

import jflash
from jflash._backends import triton
from jflash._backends.base import Device
from jflash._dispatch import choose, devices
from jflash._selfcheck.reference import reference
from jflash._selfcheck.timing import forward_and_backward
from tests.support.oracle import assert_close, draw

ANY = [np.ones((2, 5, 4, 8), np.float32)] * 3


@pytest.fixture
def installed(monkeypatch):
    """Pretends that Triton's packages have these versions. None is missing."""

    def packages(bridge="0.3.1", compiler="3.6.0"):
        def version(name):
            if found := {"jax-triton": bridge, "triton": compiler}[name]:
                return found
            raise importlib.metadata.PackageNotFoundError(name)

        monkeypatch.setattr(triton, "version", version)
        triton.missing_package.cache_clear()

    packages()
    yield packages
    triton.missing_package.cache_clear()


@pytest.fixture
def pretend(monkeypatch):
    def device(kind, capability):
        monkeypatch.setattr(devices, "device_of", lambda _: Device("gpu", kind, capability, 132))
        monkeypatch.setattr(choose, "_warned_about", set())

    return device


@pytest.mark.parametrize("name", [None, "cudnn"])
def test_falling_to_xla_on_a_gpu_warns_once(name, pretend):
    pretend("Tesla T4", 75)
    with pytest.warns(UserWarning, match="compute capability 9.0.*T4") as caught:
        jflash.attention(*ANY, implementation=name), jflash.attention(*ANY, implementation=name)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.needs("mosaic")
def test_a_general_gather_warns_with_its_reason(pretend):
    pretend("NVIDIA H100", 90)
    x, table = jnp.ones((1, 8, 1, 8), jnp.bfloat16), jnp.zeros(16)
    options = {"score_mod": lambda s, b, n, i, j: s + table[i + j]}
    with pytest.warns(UserWarning, match="score_mod does a general gather") as caught:
        jflash.attention(x, x, x, **options), jflash.attention(x, x, x, **options)
    assert len(caught) == 1
    with pytest.raises(ValueError, match="score_mod does a general gather"):
        jflash.attention(x, x, x, implementation="hopper", **options)


def test_asking_for_xla_does_not_warn(pretend):
    pretend("Tesla T4", 75)
    with warnings.catch_warnings(action="error"):
        assert jflash.attention(*ANY, implementation="xla").shape == ANY[0].shape


@pytest.mark.parametrize(
    ("kind", "H", "reason"), [("float32", 64, "float32"), ("bfloat16", 584, "head sizes up to")]
)
def test_hopper_says_why_it_cannot_serve(kind, H, reason, pretend):
    pretend("NVIDIA H100", 90)
    if jax.__version_info__ < (0, 11, 2):
        reason = "needs JAX"
    x = jax.ShapeDtypeStruct((1, 8, 1, H), kind)
    assert reason in jflash.explain(x, x, x).rejected["hopper"]
    with pytest.raises(ValueError, match=reason):
        jflash.explain(x, x, x, implementation="hopper")


def explain(kind="bfloat16", shape=(4, 4096, 8, 64), **options):
    x = jax.ShapeDtypeStruct(shape, kind)
    return jflash.explain(x, x, x, **options)


@pytest.mark.parametrize("capability", [80, 86, 87, 89, 100, 103, 120, 121])
@pytest.mark.parametrize("kind", ["bfloat16", "float16", "float32"])
def test_triton_serves_from_ampere_on(capability, kind, pretend, installed):
    pretend("a GPU", capability)
    report = explain(kind, is_causal=True)
    assert (report.implementation, list(report.rejected)) == ("triton", ["hopper"])
    assert report.tiles_visited < 0.55 * report.tiles_total


@pytest.mark.needs("mosaic")
@pytest.mark.parametrize("name", [None, "cudnn"])
def test_on_hopper_triton_serves_float32(name, pretend, installed):
    pretend("NVIDIA H100", 90)
    assert explain("bfloat16", implementation=name).implementation == "hopper"
    assert explain("float32", implementation=name).implementation == "triton"


def test_cudnn_runs_on_this_device_too():
    assert_close(jflash.attention(*ANY, implementation="cudnn"), ANY[2], jnp.float32)


@pytest.mark.needs("mosaic")
def test_on_hopper_triton_serves_short_sequences(pretend, installed):
    pretend("NVIDIA H100", 90)
    shapes = {(64, 32): "triton", (65, 32): "hopper", (64, 40): "hopper", (16, 256): "hopper"}
    for (T, H), name in shapes.items():
        assert explain(shape=(9, T, 4, H)).implementation == name
    short = {"shape": (9, 16, 4, 32)}
    assert "Triton is faster" in explain(**short).rejected["hopper"]
    assert explain(**short, implementation="hopper").implementation == "hopper"
    assert explain(**short, score_mod=lambda s, *_: -s).implementation == "triton"
    installed(None)
    assert explain(**short).implementation == "hopper"


@pytest.mark.parametrize(
    ("capability", "options", "reason"),
    [
        (75, {}, "compute capability 8.0 or later"),
        (110, {}, "cannot compile for compute capability 11.0"),
        (130, {}, "cannot compile for compute capability 13.0"),
        (80, {"kind": "float8_e5m2"}, "query is float8_e5m2"),
        (80, {"shape": (1, 8, 1, 584)}, "head sizes up to"),
        (80, {"shape": (2**20, 1, 2**11, 1)}, "grid cannot hold"),
        (80, {"score_mod": lambda s, b, n, i, j: jnp.arctan(s)}, "score_mod runs atan"),
    ],
)
def test_triton_says_why_it_cannot_serve(capability, options, reason, pretend, installed):
    pretend("a GPU", capability)
    assert reason in explain(**options).rejected["triton"]
    with pytest.raises(ValueError, match=f"implementation='triton' cannot serve.*{reason}"):
        explain(implementation="triton", **options)


@pytest.mark.parametrize(
    ("versions", "reason"),
    [
        ((None, "3.6.0"), "the jax-triton package"),
        (("0.3.1", None), "the triton package"),
        (("0.4.1", "3.6.0"), "jax-triton 0.3.1, not 0.4.1"),
        (("0.3.1", "3.5.1"), "Triton 3.6, not 3.5.1"),
    ],
)
def test_a_missing_package_names_the_extra(versions, reason, pretend, installed):
    pretend("NVIDIA A100", 80)
    installed(*versions)
    message = rf"needs {reason}.*jflash.*triton extra"
    with pytest.warns(UserWarning, match=message) as caught:
        jflash.attention(*ANY), jflash.attention(*ANY)
    assert len(caught) == 1
    with pytest.raises(ValueError, match=message):
        jflash.attention(*ANY, implementation="triton")


def exported(*inputs):
    attend = functools.partial(jflash.attention, is_causal=True)
    return export.export(jax.jit(forward_and_backward(attend)), platforms=["cuda"])(*inputs)


def test_xla_replaces_triton_under_export(pretend, installed):
    pretend("NVIDIA A100", 80)
    inputs = draw(jnp.float32, T=200)
    with pytest.warns(UserWarning, match="jax.export refuses the triton kernels") as caught:
        program = exported(*inputs[:4])
    assert len(caught) == 1
    assert "custom_call" not in program.mlir_module()
    if jax.default_backend() == "gpu":
        exact = reference(*inputs[:4], is_causal=True)
        assert_close(program.call(*inputs[:4]), (exact.out, *exact[2:5]), jnp.float32)


@pytest.mark.needs("mosaic compiler")
def test_hopper_replaces_triton_under_export(pretend, installed):
    pretend("NVIDIA H100", 90)
    module = exported(*draw(jnp.bfloat16, T=16)[:4]).mlir_module()
    assert module.count("@mosaic_gpu") == 3  # Forward, delta and backward.


@pytest.mark.parametrize(
    ("kind", "capability"),
    [
        ("Tesla V100-SXM2-16GB", 0),
        ("NVIDIA A100-SXM4-80GB", 80),
        ("NVIDIA A10G", 86),
        ("NVIDIA GeForce RTX 3090 Ti", 86),
        ("NVIDIA RTX A4000", 86),
        ("NVIDIA L4", 89),
        ("NVIDIA L40S", 89),
        ("NVIDIA RTX 5000 Ada Generation", 89),
        ("NVIDIA GH200 480GB", 90),
        ("NVIDIA GB200", 100),
        ("NVIDIA B300 SXM6 AC", 103),
        ("NVIDIA GeForce RTX 5090", 120),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 120),
    ],
)
def test_a_mesh_names_the_model(kind, capability):
    device = AbstractDevice(device_kind=kind, num_cores=None, platform="gpu")
    with use_abstract_mesh(AbstractMesh((1,), ("x",), abstract_device=device)):
        assert devices.device_of([]).capability == capability


@pytest.mark.parametrize(("given", "capability"), [("8.6", 86), ("12.0", 120), ("gfx942", 0)])
def test_a_device_tells_its_capability(given, capability):
    device = types.SimpleNamespace(platform="gpu", device_kind="any", compute_capability=given)
    assert devices._describe(device).capability == capability


@pytest.mark.filterwarnings("error")
def test_explain_takes_numpys_default_dtypes_without_a_warning():
    x = np.zeros((1, 600, 1, 8))
    assert jflash.explain(x, x, x, segment_ids=np.arange(600) // 100).tiles_visited > 0
