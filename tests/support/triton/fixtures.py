"""A pytest plugin with the fixtures that compile and interpret Triton's kernels without a GPU."""

import jax
import pytest

from jflash._backends.base import Device
from jflash._backends.triton import tuning
from jflash._dispatch import devices
from tests.support.triton.machine_code import Kernel


@pytest.fixture
def kernels_of(monkeypatch):
    """Lowers a function for a compute capability, and returns the kernels that it compiled."""
    return compiler(monkeypatch)


def compiler(monkeypatch):
    from jax_triton import triton_lib

    found, usual = [], triton_lib.compile_ttir_inplace

    def recording(*arguments):
        result = usual(*arguments)
        found.append(Kernel(result.name, result.shared_mem_bytes, result.binary))
        return result

    def lower(capability, function, *arguments):
        monkeypatch.setattr(devices, "device_of", lambda _: Device("gpu", "any", capability, 80))
        triton_lib._COMPILED_KERNEL_CACHE.clear()
        found.clear()
        jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
        return list(found)

    monkeypatch.setattr(triton_lib, "compile_ttir_inplace", recording)
    _refuse_shared_names(monkeypatch)
    return lower


def _refuse_shared_names(monkeypatch):
    """Triton names a function by its arguments' leaves, and compiles each name once.

    Two calls that differ only in where an empty tuple stands would silently share their code.
    """
    from triton.compiler import code_generator
    from triton.language import tuple as triton_tuple

    generator = code_generator.CodeGenerator
    usual_call, usual_name = generator.call_JitFunction, code_generator.mangle_fn
    calls, structures = [], {}

    def empty_places(x, path=()):
        if not isinstance(x, list | tuple | triton_tuple):
            return []
        inner = [empty_places(each, (*path, i)) for i, each in enumerate(x)]
        return [place for each in inner for place in each] if inner else [path]

    def call(self, function, arguments, *more, **options):
        calls.append(empty_places(arguments))
        return usual_call(self, function, arguments, *more, **options)

    def name(*arguments):
        found = usual_name(*arguments)
        if calls and "jflash" in arguments[0]:
            own = calls.pop()
            assert structures.setdefault(found, own) == own, f"calls of {arguments[0]} share a name"
        calls.clear()
        return found

    monkeypatch.setattr(generator, "call_JitFunction", call)
    monkeypatch.setattr(code_generator, "mangle_fn", name)


@pytest.fixture
def stored_bytes(monkeypatch):
    """Sets how many bytes of tiles wide heads may store. They then do so in calls of any size."""

    def allow(count):
        monkeypatch.setattr(tuning, "_MOST_STORED_BYTES", count)
        monkeypatch.setattr(tuning, "_FEWEST_STORED_KEYS", 0)
        monkeypatch.setattr(tuning, "_STORED_WALKS_A_CORE", 1e-6)
        jax.clear_caches()

    yield allow
    jax.clear_caches()


@pytest.fixture
def interpreted_triton(monkeypatch):
    """Runs Triton's kernels on the CPU, and gives a function that changes the card to mimic."""
    from tests.support.triton.interpreter import interpreted

    def pretend(capability, cores=1):
        device = Device("gpu", "interpreter", capability, cores)
        monkeypatch.setattr(devices, "device_of", lambda _: device)

    pretend(80)
    with jax.default_device(jax.devices("cpu")[0]), interpreted():
        yield pretend
