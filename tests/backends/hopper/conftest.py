"""Fixtures for the tests that read the compilers' dumps."""

import itertools

import pytest

from tests.support import h200

_SERIAL_NUMBERS = itertools.count()


@pytest.fixture
def fresh_kernels(monkeypatch):
    """JAX 0.12 compiles equal kernels once in a process, so this test's get names of their own."""
    from jax.experimental.pallas import mosaic_gpu

    usual, number = mosaic_gpu.kernel, next(_SERIAL_NUMBERS)

    def renamed(*arguments, kernel_name, **options):
        return usual(*arguments, kernel_name=f"{kernel_name}_{number}", **options)

    monkeypatch.setattr(mosaic_gpu, "kernel", renamed)
    h200.forget_kernels()
    yield
    h200.forget_kernels()
