"""Editors and type checkers see every option of every public function and layer."""

import inspect
import pathlib
import re

import pytest

import jflash
from jflash._api.options import DEFAULTS, NAMES, PASSED_BY_LINEN, RowOptions
from jflash.nn import _options, _signatures

ROOT = pathlib.Path(jflash.__file__).parents[1]
#: Each takes `{}` in place of one option.
CALLS = [
    "jflash.attention(x, x, x, {}).shape",
    "jflash.attention(x, x, x, return_residual=True, {})[1].shape",
    "jflash.attention_varlen(x, x, x, [0, 3], {}).shape",
    "jflash.ring_attention(x, x, x, axis_name='tokens', {}).shape",
    "jflash.context_parallel_attention(x, x, x, axis_name='tokens', strategy='ring', {}).shape",
    "jflash.explain(x, x, x, {}).tiles_total",
    "jflash.explain(x, x, x, segment_ids=jax.ShapeDtypeStruct((3,), int), {})",
    "jflash.nn.linen.attention_fn({})",
    "jflash.nn.linen.MultiHeadAttention(num_heads=4, {})",
    "jflash.nn.linen.MultiHeadAttention(num_heads=4)(x, {})",
    "jflash.nn.nnx.MultiHeadAttention(4, 8, rngs=nnx.Rngs(0), sinks=nnx.Param(x), {})",
    "jflash.nn.nnx.MultiHeadAttention(4, 8, rngs=nnx.Rngs(0))(x, {})",
    "jflash.nn.haiku.MultiHeadAttention(4, 8, {})",
    "jflash.nn.haiku.MultiHeadAttention(4, 8)(x, x, x, {})",
    "jflash.nn.equinox.MultiheadAttention(4, 8, key=x, {})",
    "jflash.nn.equinox.MultiheadAttention(4, 8, key=x)(x, x, x, {})",
]

NOT_IN_A_RING = "forward_mode", "batch_invariant", "key_scale", "value_scale", "value_size"


def keywords(function):
    return {x.name: x.default for x in inspect.signature(function).parameters.values()}


@pytest.mark.parametrize(
    ("function", "unlisted"),
    [
        (jflash.attention, []),
        (jflash.explain, ["dropout_rate", "precision"]),
        (jflash.ring_attention, ["bias", *NOT_IN_A_RING, *PASSED_BY_LINEN]),
        (jflash.context_parallel_attention, ["bias", *NOT_IN_A_RING, *PASSED_BY_LINEN]),
        (jflash.attention_varlen, ["bias", *PASSED_BY_LINEN, *RowOptions.__annotations__]),
    ],
)
def test_a_function_lists_the_record(function, unlisted):
    listed = {name: x for name, x in keywords(function).items() if name in NAMES}
    assert listed == {name: DEFAULTS.get(name) for name in NAMES if name not in unlisted}


def test_attention_has_no_option_outside_the_record():
    assert set(keywords(jflash.attention)) == {"query", "key", "value", *NAMES}


@pytest.mark.parametrize(
    ("record", "named"),
    [
        (_signatures.AttentionFnOptions, ["bias", "mask"]),
        (_signatures.LinenCallOptions, ["mask"]),
        (_signatures.NnxCallOptions, ["mask", "is_causal"]),
        (_signatures.NnxArguments, []),
        (_signatures.HaikuCallOptions, ["mask"]),
        (_signatures.HaikuOptions, []),
        (_signatures.PlainCallOptions, ["mask"]),
    ],
)
def test_a_layer_lists_all_that_it_takes(record, named):
    assert {*record.__annotations__, *named} >= set(_options.NAMES)


def test_the_nnx_layer_lists_flaxs_own_arguments():
    nnx = pytest.importorskip("flax.nnx")
    own = {
        *keywords(jflash.nn.nnx.MultiHeadAttention.__init__),
        *_signatures.NnxArguments.__annotations__,
    }
    assert own - set(_options.NAMES) - {"keywords", "rotary"} == set(
        keywords(nnx.MultiHeadAttention.__init__)
    )


def test_mypy_reports_a_misspelt_option_and_a_wrong_type(tmp_path):
    mypy = pytest.importorskip("mypy.api")
    head = ["import jax, jflash", "from flax import nnx", "x = jax.numpy.ones(3)"]
    right = [call.format("is_causal=True, local_window_size=(8, None)") for call in CALLS]
    wrong = [call.format(x) for x in ("is_casual=True", "logits_soft_cap='30'") for call in CALLS]
    lines = [*head, *right, *wrong]
    (program := tmp_path / "program.py").write_text("\n".join(lines))
    # With the project's settings, it reuses what `make lint` has analysed.
    settings = ["--config-file", ROOT / "pyproject.toml", "--cache-dir", ROOT / ".mypy_cache"]
    report, _, _ = mypy.run([str(x) for x in (*settings, program)])
    numbers = {int(x) for x in re.findall(r"program\.py:(\d+): error", report)}
    assert {lines[number - 1] for number in numbers} == set(wrong), report
