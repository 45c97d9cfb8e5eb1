"""Runs the Hopper kernels in JAX's interpreter, on a device with one multiprocessor."""

import contextlib
from unittest import mock

import jax

from jflash._backends.base import Device
from jflash._dispatch import devices


@contextlib.contextmanager
def on_one_interpreted_block():
    """The interpreter would take the atomics of several blocks for races."""
    from tests.support.hopper.interpreter import interpreted

    device = mock.patch.object(
        devices, "device_of", return_value=Device("gpu", "interpreter", 90, 1)
    )
    with device, jax.default_device(jax.devices("cpu")[0]), interpreted():
        yield
