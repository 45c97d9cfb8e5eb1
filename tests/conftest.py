"""The settings of JAX and XLA for all tests, and the fixtures that choose a back end."""

import gc
import importlib.metadata
import os
import shutil

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# The tests spend most of their time compiling.
if shutil.which("nvidia-smi"):
    flags = "--xla_gpu_autotune_level=0"
else:
    flags = "--xla_backend_optimization_level=0"
    if importlib.metadata.version("jaxlib").startswith("0.10."):  # Later ones lack this flag.
        flags += " --xla_cpu_use_fusion_emitters=false"
os.environ.setdefault("XLA_FLAGS", flags)
# JAX's interpreter hangs if XLA's pool runs out of threads. It can block one for the launch, one
# for each warpgroup and one for each lone warp, which makes nine in the backward kernel.
os.environ.setdefault("NPROC", "16")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["KERAS_BACKEND"] = "jax"

import jax
import jax.numpy as jnp
import pytest

from jflash._api import serve
from jflash._dispatch import choose, devices
from jflash.sparse import _kernels
from jflash.sparse._backends import SparseXla
from tests.support.hopper import assembler

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")
# Each operation would carry pytest's deep stack into the compiler.
jax.config.update("jax_traceback_in_locations_limit", 0)

_CHECKS = "oracle", "frameworks", "means", "models", "sequences", "spoiling", "sparse.dense"
_CHECKS += "derivatives.oracle", "slow_back_end", "triton.machine_code", "logits"
pytest.register_assert_rewrite(*(f"tests.support.{name}" for name in _CHECKS))
pytest_plugins = [
    "pytester",
    "tests.support.selection",
    "tests.support.needs",
    "tests.support.triton.fixtures",
]


def _if_it_runs(back_end):
    return pytest.param(back_end, marks=pytest.mark.needs(back_end))


def pytest_configure():
    assembler.use_one_for_all()
    # Tracing makes many small objects, and each collection would walk all that JAX has cached.
    gc.set_threshold(100_000, 20, 20)


@pytest.fixture(params=[_if_it_runs(x) for x in ("xla", "hopper", "triton")], scope="session")
def implementation(request):
    """Each back end in turn."""
    return request.param


@pytest.fixture
def compiles():
    """Calls a function, and says whether JAX traced or compiled anything for it."""
    events = []

    def listener(event, _, **kwargs):
        events.append(event)

    def during(function):
        events.clear()
        jax.block_until_ready(function())
        return any("compile" in event for event in events)

    jax.monitoring.register_event_duration_secs_listener(listener)
    yield during
    jax.monitoring.unregister_event_duration_listener(listener)


@pytest.fixture(scope="session")
def dtype(implementation):
    """The most exact dtype that the back end takes, which shows mistakes best."""
    return jnp.float16 if implementation == "hopper" else jnp.float32


@pytest.fixture
def in_float32(implementation, dtype):
    """Each back end that takes float32."""
    if dtype != jnp.float32:
        pytest.skip(f"the {implementation} back end takes no float32")
    return implementation


@pytest.fixture(params=["xla", _if_it_runs("triton")])
def sparse_kernels(request, monkeypatch):
    """Each back end of the block-sparse operations in turn."""
    if request.param == "xla":
        device = devices.device_of([])
        monkeypatch.setattr(_kernels, "choose_sparse", lambda *_: SparseXla(device))
    elif request.param == "interpreted":
        request.getfixturevalue("interpreted_triton")
    return request.param


@pytest.fixture
def each_default(implementation, monkeypatch):
    """Each back end in turn, for the functions that take no `implementation`."""

    def backend_for(request, *rest):
        return choose.backend_for(request._replace(implementation=implementation), *rest)

    monkeypatch.setattr(serve, "backend_for", backend_for)
    return implementation
