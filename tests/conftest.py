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
# JAX's interpreter blocks a thread of XLA's pool for each warpgroup, and hangs if they run out.
os.environ.setdefault("NPROC", "8")
os.environ.setdefault("OMP_NUM_THREADS", "1")

import jax
import jax.numpy as jnp
import pytest

import jflash
from jflash._api import attention
from jflash._backends.triton import cannot_compile, missing_package
from jflash._dispatch import choose, devices
from jflash.sparse import _kernels
from jflash.sparse._backends import SparseXla
from tests.support import gpu, selection

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")
pytest.register_assert_rewrite("tests.support.oracle", "tests.support.sparse.dense")


def pytest_addoption(parser):
    parser.addoption("--set", choices=selection.SETS, help="run only this list in tests/sets")
    parser.addoption("--require-gpu", action="store_true", help="fail, not skip, without a GPU")


def pytest_sessionstart(session):
    if session.config.getoption("require_gpu") and (reason := gpu.why_not_ready()):
        raise pytest.UsageError(reason)


def pytest_ignore_collect(collection_path, config):
    name = config.getoption("set")
    if name and collection_path.match("test_*.py") and collection_path not in selection.files(name):
        return True
    return None


def pytest_collection_modifyitems(config, items):
    kept = items
    if name := config.getoption("set"):
        kept = selection.members(name, kept)
    if os.environ.get("JFLASH_THIN"):
        kept = selection.thinned(kept)
    config.hook.pytest_deselected(items=list(set(items).difference(kept)))
    items[:] = kept


@pytest.fixture(params=["xla", "hopper", "triton"], scope="session")
def implementation(request):
    """Each back end in turn."""
    x = jax.ShapeDtypeStruct((1, 8, 1, 8), jnp.bfloat16)
    try:
        return jflash.explain(x, x, x, implementation=request.param).implementation
    except ValueError as reason:
        pytest.skip(str(reason))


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


@pytest.fixture(params=["xla", "triton"])
def sparse_kernels(request, monkeypatch):
    """Each back end of the block-sparse operations in turn."""
    device = devices.device_of([])
    if request.param == "xla":
        monkeypatch.setattr(_kernels, "choose_sparse", lambda *_: SparseXla(device))
    elif reason := cannot_compile(device, jnp.float32, "") or missing_package():
        pytest.skip(f"the Triton back end cannot serve: {reason}")
    return request.param


@pytest.fixture
def each_default(implementation, monkeypatch):
    """Each back end in turn, for the functions that take no `implementation`."""

    def backend_for(request, *rest):
        return choose.backend_for(request._replace(implementation=implementation), *rest)

    monkeypatch.setattr(attention, "backend_for", backend_for)
    return implementation


@pytest.fixture
def big_gpu():
    memory = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    if memory < 55e9:
        pytest.skip("needs a GPU with 80 GB")
