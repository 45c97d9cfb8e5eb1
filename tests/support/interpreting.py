"""What both interpreters of GPU kernels need of jflash."""

import contextlib
from unittest import mock

import jax

from jflash._jax import kernel_call
from jflash._jax.target import Target

_USUAL = kernel_call._KernelCall.__call__


def called_in_place(call, *arrays):
    """Runs a kernel call's CUDA branch at once, where JAX would lower it for the CPU."""
    if call.rules.transpose and not call.rules.push_forward:  # A tangent, to be transposed.
        return _USUAL(call, *arrays)
    return _on_a_gpu(call, *arrays)


def _on_a_gpu(call, *arrays):
    return call.on(call.select(Target("cuda"))).run(*arrays)


@contextlib.contextmanager
def with_rules():
    """For tangents and second derivatives, whose rules need the calls to stay primitives.

    Nothing is compiled but the kernels, so those without a use run too.
    """

    def run(*arrays, call, **_):
        with jax.disable_jit(False):
            results = jax.jit(lambda *arrays: _on_a_gpu(call, *arrays))(*arrays)
        return jax.block_until_ready(results)  # The interpreters hang beside other work.

    with (
        mock.patch.object(kernel_call._KernelCall, "__call__", _USUAL),
        mock.patch.object(kernel_call._kernel_p, "impl", run),
        jax.disable_jit(),
    ):
        yield
