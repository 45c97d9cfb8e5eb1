"""Shows without a GPU that no program holds code which older assemblers get wrong."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash import masks
from jflash._functions.closures import over_axes
from tests.support import h200
from tests.support.h200_calls import arguments, everything
from tests.support.hopper import assembler
from tests.support.integer_code import (
    NAMED,
    PLACES,
    as_mask,
    as_score_mod,
    drawn,
    in_both_places,
    traced_options,
)

pytestmark = pytest.mark.needs("mosaic compiler")


def assert_safe(lowered, folder):
    for ptx in assembler.ptx_of_xla(lowered, folder):
        assert not assembler.endangered_negations(ptx)
        assert "add.s16x2" not in ptx


def on_a_grid(functions):
    like = arguments()[1]
    places = (like.update(shape=x.shape) for x in PLACES)
    return jax.jit(lambda *at: [over_axes(each, 2)(*at) for each in functions]).lower(*places)


def with_a_table(name):
    attend = functools.partial(jflash.attention, mask=as_mask(NAMED[name]))
    return jax.jit(attend).lower(*arguments(T=1024, H=64)[0][:3])


@pytest.mark.parametrize("name", ["neighbours in a volume", "hidden negation"])
def test_the_check_fails_without_opaque(name, tmp_path, monkeypatch, request):
    monkeypatch.setattr("jflash._functions.interpreter.safe_operands", lambda _, operands: operands)
    h200.forget_kernels()
    request.addfinalizer(h200.forget_kernels)
    found = assembler.ptx_of_xla(with_a_table(name), tmp_path)
    assert any(map(assembler.endangered_negations, found))


def test_the_fault_is_in_the_releases_that_the_extra_excludes(tmp_path):
    (ptx,) = assembler.ptx_of_xla(on_a_grid([lambda i, j: jnp.maximum(abs(i), j)]), tmp_path)
    code = assembler.machine_code(ptx, tmp_path)
    # max(i, i, j), where it should be max(i, -i, j).
    is_wrong = re.search(r"VIMNMX3 R\d+, (R\d+)(\.reuse)?, \1\b", code) is not None
    assert is_wrong == ((12, 6) <= assembler.version() < (13, 4)), code


def test_mask_functions(tmp_path):
    functions = (as_mask(each).fn for each in [*NAMED.values(), *map(drawn, range(30))])
    assert_safe(on_a_grid([functools.partial(fn, 0, 0) for fn in functions]), tmp_path)


@pytest.mark.parametrize("name", ["neighbours in a volume", "hidden negation"])
def test_a_table_of_bits(name, tmp_path):
    assert_safe(with_a_table(name), tmp_path)


@pytest.mark.parametrize("implementation", ["hopper", "xla"])
@pytest.mark.usefixtures("fresh_kernels")
def test_score_mods(implementation, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    (q, k, v, *_), offset = arguments(T=1024, H=64)
    options = {
        "score_mod": as_score_mod(in_both_places(2)),
        "alibi_slopes": np.ones(16, np.float32),
    }
    attend = functools.partial(jflash.attention, implementation=implementation, **options)
    lowered = jax.jit(lambda x, *qkv: attend(*qkv, query_offset=-x)).lower(offset, q, k, v)
    assert_safe(lowered, tmp_path)
    kernel = "".join(capfd.readouterr())
    assert ("max.s32" in kernel) == (implementation == "hopper")
    assert not assembler.endangered_negations(kernel)


def windows(inputs, x):
    options = traced_options([x, x + 1, x + 2]) | {"return_residual": True}
    mask = masks.Window(-x[0], abs(x[1])) | masks.Prefix(-x)
    attend = functools.partial(jflash.attention, mask=mask, **options)
    results, pull_back = jax.vjp(attend, *inputs[:3])
    return results, pull_back(inputs[3:])


def documents(inputs, _):
    return everything(inputs, is_causal=True, segment_ids=-inputs.d_lse[..., 0].astype(int))


def packed(inputs, x):
    q, k, v = (each[0] for each in inputs[:3])
    return jflash.attention_varlen(q, k, v, -x, abs(x), is_causal=True, local_window_size=9)


@pytest.mark.parametrize(
    ("program", "T"), [(windows, 1), (windows, 1024), (documents, 1024), (packed, 1)]
)
def test_traced_schedules(program, T, tmp_path):
    assert_safe(jax.jit(program).lower(*arguments(T=T, S=1024, K=4, H=64)), tmp_path)
