"""Compiles the Triton kernels to machine code for each generation of GPU, which needs none."""

import functools
import itertools
import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

import jflash
from jflash._backends.base import Device
from jflash._backends.triton import tuning
from jflash._dispatch import devices
from tests.support import h200, oracle
from tests.support.cases import CASES, KINDS, lengths
from tests.support.h200_calls import on_four_gpus
from tests.support.hopper.assembler import endangered_negations
from tests.support.meshes import collectives
from tests.support.term_cases import TERM_CASES, everything
from tests.support.triton.machine_code import MOST_SPILLED_BYTES, SHARED_MEMORY, assert_they_fit
from tests.support.with_reference import modifier, normal

pytestmark = pytest.mark.needs("triton compiler")

ROOT = pathlib.Path(__file__).parents[3]
WIDTHS = 64, 128, 256, tuning.WIDE


def runner(**options):
    return functools.partial(oracle.run, implementation="triton", **options)


def variants(capability, kind, H):
    """Each gets other tiles or other kernels. 8.6 stands in for the cards that have its tiles."""
    yield "masks"
    has_tiles_of_86 = capability in (89, 120)
    if kind == "16 bits" or not has_tiles_of_86:
        yield "every term"
    if capability == 86 or (kind == "16 bits" and not has_tiles_of_86):
        yield "vectors"
    if not has_tiles_of_86 and tuning.TABLES[capability][kind, H][-1]:
        yield "beside atomics"


@pytest.mark.parametrize(
    ("capability", "kind", "H", "variant"),
    [
        (*row, variant)
        for row in itertools.product(SHARED_MEMORY, KINDS, WIDTHS)
        for variant in variants(*row)
    ],
)
def test_it_fits_the_card(capability, kind, H, variant, kernels_of, stored_bytes, tmp_path):
    if H == tuning.WIDE:
        stored_bytes(0)
    function, inputs, counts = call_of(kind, H, variant)
    kernels = kernels_of(capability, function, inputs)
    assert len(kernels) - (H == tuning.WIDE) in counts  # A wide dV has its own launch.
    assert_they_fit(kernels, capability, tmp_path)


@pytest.mark.parametrize(
    ("capability", "variant"),
    [(x, variant) for x in SHARED_MEMORY for variant in variants(x, "16 bits", tuning.WIDE)],
)
def test_stored_tiles_fit_the_card(capability, variant, kernels_of, stored_bytes, tmp_path):
    stored_bytes(2**30)
    function, inputs, _ = call_of("16 bits", tuning.WIDE, variant)
    kernels = kernels_of(capability, function, inputs)
    names = {x.name for x in kernels}
    assert "jflash_gradients" in names
    assert ("jflash_outputs" in names) == (capability == 90)
    assert_they_fit(kernels, capability, tmp_path)


def call_of(kind, H, variant):
    """A function, its inputs, and how many kernels it may have if it stores no tiles."""
    (dtype, precision), (shape, masks) = KINDS[kind], CASES[f"ragged_every_mask_{min(H, 256)}"]
    shape = shape | {"H": H, "Hv": min(H, 512)}
    every = everything(2, 2, 700, 700)
    fixed = {"score_mod": modifier(lambda xp, s, b, n, i, j: xp.tanh(s) - xp.abs(i - j) / 64)}
    terms, counts = {
        "masks": ({}, (2, 3)),
        "every term": (every, (5,)),
        "vectors": (every | {"bias": normal(700)}, (4,)),
        "beside atomics": ({x: every[x] for x in every if x != "alibi_slopes"} | fixed, (3,)),
    }[variant]
    function = runner(precision=precision, **masks, **terms)
    return function, oracle.draw(dtype, **shape), counts


@pytest.mark.parametrize(
    "name",
    [
        "one_token",
        "ragged_head_1_values_1",
        "ragged_head_32_values_256",
        "ragged_head_256_values_64",
        "ragged_bias_2x1x1x270",
        "ragged_bias_2x4x1x1",
        "bias_of_8_bits",
        "ragged_triangle",
        "ragged_soft_cap_1000000.0",
        "ragged_dropout_128",
        "gemma_2",
        "score_mod_of_many_operations",
    ],
)
def test_other_cases_fit_the_smallest_card(name, kernels_of):
    shape, options = (CASES | TERM_CASES)[name]
    kernels = kernels_of(86, runner(**options), oracle.draw(jnp.float16, **shape))
    assert 0 < max(kernel.shared_bytes for kernel in kernels) <= SHARED_MEMORY[86] * 1024


@pytest.mark.parametrize("capability", tuning.TABLES.keys() - SHARED_MEMORY)
def test_the_other_cards_assemble(capability, kernels_of, tmp_path):
    for kernel in kernels_of(capability, runner(), oracle.draw(jnp.bfloat16)):
        assert kernel.spilled_bytes(tmp_path) <= MOST_SPILLED_BYTES


def paged_call(dtype, stored=None, H=128, tokens=None, most_pages=512, N=32, K=8, **options):
    """A function and its arguments. Without `tokens` it decodes."""
    array = jax.ShapeDtypeStruct
    key, value = (array((2**14, 16, K, size), stored or dtype) for size in (H, min(H, 512)))
    scale = stored and array(key.shape[:3], jnp.float32)
    integers = [array(shape, jnp.int32) for shape in [(8, most_pages), (8,), (9,)]]
    is_latent = "value_size" in options

    def attend(scale, *arrays):
        scales = {"key_scale": scale, "value_scale": None if is_latent else scale}
        return jflash.paged_attention(*arrays, **scales, **options, implementation="triton")

    query = array((tokens or 8, N, H), dtype)
    return attend, scale, query, key, None if is_latent else value, *integers[: 2 + bool(tokens)]


SERVING = {
    "decoding": {},
    "8 bits": {"stored": jnp.float8_e4m3fn},
    "mixed": {"tokens": 512},
    "mixed in 8 bits": {"tokens": 512, "stored": jnp.int8, "logits_soft_cap": 30.0},
    "invariant decoding": {"batch_invariant": True},
    "invariant mixed": {"tokens": 512, "batch_invariant": True, "stored": jnp.float8_e5m2},
}
LATENT = {"value_size": 512, "K": 1}
LATENTS = {
    "latent": LATENT | {"N": 128},
    "latent of 32 heads": LATENT,
    "latent of 16 heads": LATENT | {"N": 16},
    "latent of 16 heads in 8 bits": LATENT | {"N": 16, "stored": jnp.int8},
    "mixed latent in 8 bits": LATENT | {"tokens": 512, "stored": jnp.float8_e4m3fn},
    "invariant latent": LATENT | {"N": 16, "batch_invariant": True},
}


def serving_variants(capability, kind, H):
    """8.6 has the least shared memory, and stands in for the cards that have its tiles."""
    if (kind, H) == ("16 bits", 128):
        return SERVING
    if capability in (89, 120):
        return []
    if (kind, H) == ("16 bits", tuning.WIDE):
        return SERVING | LATENTS
    return ["mixed", "invariant mixed", *["decoding"] * (capability == 86)]


@pytest.mark.parametrize(
    ("capability", "kind", "H", "variant"),
    [
        (*row, variant)
        for row in itertools.product(SHARED_MEMORY, KINDS, WIDTHS)
        for variant in serving_variants(*row)
    ],
)
def test_serving_fits_the_card(capability, kind, H, variant, kernels_of, tmp_path):
    (dtype, precision), options = KINDS[kind], (SERVING | LATENTS)[variant]
    kernels = kernels_of(capability, *paged_call(dtype, H=H, precision=precision, **options))
    assert [x.name for x in kernels] == ["jflash_forward", "jflash_combine"]
    for kernel in kernels:
        assert kernel.shared_bytes <= SHARED_MEMORY[capability] * 1024, kernel.name
        assert kernel.spilled_bytes(tmp_path) <= MOST_SPILLED_BYTES, kernel.name
        assert not endangered_negations(kernel.ptx), kernel.name
        if "invariant" in variant:  # ptxas may fuse those that name no rounding.
            assert not re.search(r"(add|sub|mul)\.f32", kernel.ptx), kernel.name


@pytest.mark.parametrize(("pages", "columns"), [(1, 4), (9, 1)])
def test_a_single_page_fits_the_card(pages, columns, kernels_of):
    """The keys' addresses then need no load within the loop, so all its stages hold keys."""
    query = jax.ShapeDtypeStruct((64, 16, 256), jnp.bfloat16)
    pool = jax.ShapeDtypeStruct((pages, 32, 2, 256), jnp.bfloat16)
    integers = (jax.ShapeDtypeStruct(x, jnp.int32) for x in ((4, columns), (4,), (5,)))
    attend = functools.partial(jflash.paged_attention, implementation="triton")
    kernels = kernels_of(90, attend, query, pool, pool, *integers)
    assert 0 < max(x.shared_bytes for x in kernels) <= SHARED_MEMORY[90] * 1024


@pytest.mark.parametrize("without", ["dropout", "bias"])
def test_dense_decoding_compiles_with_terms_and_masks(without, kernels_of):
    shape, masks = CASES["ragged_decode_every_mask"]
    inputs = oracle.draw(jnp.float32, **shape)
    (B, T, N, _), S = inputs.query.shape, inputs.key.shape[1]
    options = everything(B, N, T, S) | masks
    options = {name: x for name, x in options.items() if without not in name}
    options |= {"mask": options["mask"].mask, "batch_invariant": without == "dropout"}
    attend = functools.partial(oracle.attend, implementation="triton", **options)
    kernels = kernels_of(86, attend, *inputs[:3], *oracle.learned(options))
    assert 0 < max(kernel.shared_bytes for kernel in kernels) <= SHARED_MEMORY[86] * 1024


@pytest.mark.parametrize("variant", ["decoding", "mixed"])
def test_pages_come_through_a_pipeline(variant, kernels_of, tmp_path):
    """A thread copies 16 times 16 bytes for a step. It does so for two steps before the loop."""
    kernel, _ = kernels_of(90, *paged_call(jnp.bfloat16, **SERVING[variant]))
    assert len(re.findall(r"cp\.async\.cg.*, 0x10,", kernel.ptx)) == 3 * 16
    assert "serialized" not in kernel.report(tmp_path)


def test_a_latent_is_loaded_once(kernels_of, tmp_path):
    """A thread copies 18 times 16 bytes for 64 keys, and each warpgroup scores half of those."""
    kernel, _ = kernels_of(90, *paged_call(jnp.bfloat16, H=576, **LATENTS["latent"]))
    assert len(re.findall(r"cp\.async\.cg.*, 0x10,", kernel.ptx)) == 2 * 18
    assert kernel.ptx.count(".m64n32k16.") == 576 // 16
    assert "serialized" not in kernel.report(tmp_path)


def test_e5m2_compiles_for_an_older_card_after_a_later_one():
    """Triton keeps the conversion that a process first chose, so this takes a new process."""
    program = """
import pathlib, tempfile, jax, jflash, pytest
from tests.support.triton import fixtures
compile_for = fixtures.compiler(pytest.MonkeyPatch())
q, k = (jax.ShapeDtypeStruct((1, 64, 1, 64), x) for x in ("bfloat16", "float8_e5m2"))
for capability in (89, 86):
    attend = lambda q, k: jflash.attention(q, k, k, key_scale=0.5, implementation="triton")
    (kernel,) = compile_for(capability, attend, q, k)
    jax.clear_caches()
    with tempfile.TemporaryDirectory() as folder:
        kernel.spilled_bytes(pathlib.Path(folder))
    print("e5m2x2" in kernel.ptx)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT)
    assert printed.split() == [b"True", b"False"]


def test_packed_sequences_keep_their_products_in_flight(kernels_of, tmp_path):
    x = jax.ShapeDtypeStruct((4096, 8, 128), jnp.bfloat16)
    attend = functools.partial(jflash.attention_varlen, is_causal=True, implementation="triton")
    (kernel,) = kernels_of(90, attend, x, x, x, jnp.arange(9))
    assert "serialized" not in kernel.report(tmp_path)


@pytest.mark.parametrize(
    ("dtype", "stored"), [(jnp.bfloat16, jnp.float8_e4m3fn), (jnp.float32, None)]
)
def test_a_cache_is_not_copied(dtype, stored, monkeypatch):
    """Neither to give 8.0 its bytes as integers, nor to round it to TF32."""
    monkeypatch.setattr(devices, "device_of", lambda _: Device("gpu", "any", 80, 80))

    def temporary_bytes(most_pages):
        attend, *arguments = paged_call(dtype, stored, most_pages=most_pages, precision="default")
        compiled = h200.lower(jax.jit(attend), arguments).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(2**14) < temporary_bytes(2**7) + 2**12 < 2**23


def test_idle_tokens_leave_the_pipelines_their_depth(kernels_of):
    def shared_bytes(**options):
        kernels = kernels_of(90, runner(**options), oracle.draw(jnp.bfloat16, T=512, H=128))
        return [kernel.shared_bytes for kernel in kernels]

    assert shared_bytes(**lengths([400], [300])) == shared_bytes()


def test_layers_of_one_shape_compile_once(kernels_of):
    def three_layers(inputs):
        def model(q, k, v):
            for _ in range(3):
                q, lse = jflash.attention(q, k, v, is_causal=True, return_residual=True)
            return q, lse

        return oracle.with_gradients(model, inputs)

    kernels = kernels_of(80, three_layers, oracle.draw(jnp.bfloat16))
    assert [x.name for x in kernels] == ["jflash_forward", "jflash_backward", "jflash_reduction"]


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_four_gpus_need_no_collective(how):
    compiled = on_four_gpus(how, is_causal=True, implementation="triton")
    # Forward, backward and a reduction, and the check of the lengths on the output and on dQ.
    assert compiled.as_text().count('custom_call_target="triton_kernel_call"') == 5
    assert not collectives(compiled)


def test_it_leaves_the_cache_of_triton_alone():
    program = """
import os
from jflash._backends.triton.launch import bridge
os.environ["TRITON_CACHE_DIR"] = "mine"
bridge()
print(os.environ["TRITON_CACHE_DIR"])
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT).split() == [b"mine"]
