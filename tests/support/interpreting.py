"""What both interpreters of GPU kernels need of jflash."""

from jflash._jax import kernel_call
from jflash._jax.target import Target


def called_in_place(call, *arrays, usual=kernel_call._KernelCall.__call__):
    """Runs a kernel call's CUDA branch at once, where JAX would lower it for the CPU."""
    if call.transpose:
        return usual(call, *arrays)
    return call.on(call.select(Target("cuda"))).run(*arrays)
