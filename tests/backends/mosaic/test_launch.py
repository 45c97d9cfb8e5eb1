"""How a kernel's warpgroups part ways."""

import collections

import jax
import jax.numpy as jnp
import pytest

from tests.support import h200

pytestmark = pytest.mark.needs("mosaic compiler")


def test_each_role_is_lowered_once():
    from jflash._backends.mosaic.internals import plgpu
    from jflash._backends.mosaic.launch import Role, launch

    lowerings = collections.Counter()

    def counted(name):
        count = plgpu.inline_mgpu()(lambda _: lowerings.update([name]))
        return lambda _: count()

    def roles(*_):
        warps = Role.of_warps(128, *((counted(name), 1) for name in "def"))
        return [*(Role(counted(name), warpgroups=1, registers=128) for name in "abc"), warps]

    def kernel(x):
        out = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return launch("roles", roles, x, out, (), updated=(), warpgroups=4, blocks=1)

    h200.lower(jax.jit(kernel), [jnp.zeros(8)])
    assert lowerings == dict.fromkeys("abcdef", 1)
