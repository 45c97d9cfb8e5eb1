"""What jflash takes from JAX without a promise is still there, and still means the same."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

from jflash._jax import internals


@pytest.mark.parametrize("name", internals.__all__)
def test_a_name_exists(name):
    assert getattr(internals, name) is not None


def test_sparse_matrices():
    assert internals.bcsr_class().fromdense(jnp.eye(2)).nse == 2


def test_primitives_are_found_by_name():
    assert {lax.add_p, lax.gather_p, lax.while_p} <= set(internals.public_primitives())


def test_a_setting_follows_its_context():
    for value in (True, False):
        with jax.debug_nans(value):
            assert internals.setting(jax.debug_nans) is value


def test_a_type_tells_its_varying_axes():
    found = []

    def look(x):
        found.extend(internals.varying_axes_of(jax.typeof(y)) for y in (x, jnp.ones(1)))
        return x

    mesh = jax.sharding.Mesh(jax.devices()[:1], "rows")
    jax.eval_shape(
        jax.shard_map(look, mesh=mesh, in_specs=jax.P("rows"), out_specs=jax.P("rows")), np.ones(2)
    )
    assert found == [{"rows"}, set()]


@pytest.mark.parametrize("is_exported", [False, True])
def test_a_lowering_rule_learns_of_its_program(is_exported):
    found = []

    def rule(context, x):
        found.append(internals.Lowering.of(context))
        found.append("".join(internals.signature_attributes(context)))
        if not is_exported:
            placed = internals.on_devices(context, (device,), [])
            assert internals.Lowering.of(placed).devices == (device,)
        return [x]

    probe = internals.Primitive("probe")
    probe.def_abstract_eval(lambda x: x)
    internals.register_lowering(probe, rule)
    device = jax.devices("cpu")[0]
    x = jax.device_put(np.ones(2), jax.NamedSharding(jax.sharding.Mesh([device], "x"), jax.P()))
    function = jax.jit(probe.bind)
    export.export(function, platforms=["cpu"])(x) if is_exported else function.lower(x)
    program, attributes = found
    assert (program.platform, program.size, program.is_exported) == ("cpu", 1, is_exported)
    assert "jax.result_info" in attributes
