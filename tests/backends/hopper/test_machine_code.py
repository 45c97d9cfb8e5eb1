"""Compiles the Hopper kernels to machine code, which needs no GPU."""

import functools
import importlib
import re

import jax
import jax.numpy as jnp
import pytest

import jflash
from jflash import masks
from tests.support import h200
from tests.support.derivatives import cases, oracle, ways
from tests.support.h200_calls import arguments, derivative, everything
from tests.support.hopper import assembler, machine_code
from tests.support.hopper.kernels import BOTH_PASSES, WITH_REDUCTION, WITHOUT_FINISH, kernels
from tests.support.oracle import with_gradients
from tests.support.term_cases import t5
from tests.support.with_reference import closure

pytestmark = pytest.mark.needs("mosaic compiler")

#: A few spilled words stay outside the inner loops. A spilled tile is 128 bytes at least.
MOST_SPILLED_BYTES = 64
SMALL = {"delta", "finish", "combine", "spoil"}


@pytest.fixture
def ptxas_report(fresh_kernels, monkeypatch, capfd):
    """The kernels' PTX, what ptxas printed, and the machine code."""
    importlib.import_module("jax.experimental.mosaic.gpu")  # It sets the next variable.
    monkeypatch.setenv("MOSAIC_GPU_CUDA_ROOT", str(assembler.FROM_PIP))  # For nvdisasm.
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_SASS", "1")
    return lambda: "".join(capfd.readouterr())


def assert_fast(report, kernels, most=MOST_SPILLED_BYTES):
    """`kernels` counts the large ones."""
    names = re.findall(r"Compiling entry function 'jflash_([a-z]+)", report)
    assert len([x for x in names if x not in SMALL]) == kernels, report
    spills = [int(size) for size in re.findall(r"stack frame, (\d+) bytes spill stores", report)]
    assert len(spills) == len(names), report
    assert max(spills) <= most, report
    assert "Potential Performance Loss" not in report  # Serialised wgmma, or ignored setmaxnreg.
    assert re.search("HG?MMA", report), "needs nvdisasm"
    assert not machine_code.overwritten_operands(report)
    assert not machine_code.writes_in_flight(report)
    assert not assembler.endangered_negations(report)


@pytest.mark.parametrize("masking", ["none", "causal", "everything"])
@pytest.mark.parametrize(
    ("T", "H", "Hv"),
    [
        (1024, 64, 64),
        (6144, 64, 64),
        (384, 128, 128),
        (4096, 128, 128),
        (2048, 80, 80),
        (4096, 256, 256),
        (1024, 192, 128),
        (1024, 192, 192),
        (6144, 32, 32),
        (6144, 48, 48),
        (6144, 56, 56),
    ],
)
def test_machine_code_is_fast(T, H, Hv, masking, ptxas_report):
    if masking == "everything":
        operands = arguments(T=T + 3, K=4, H=H, Hv=Hv)
        function = functools.partial(everything, is_causal=True, local_window_size=500)
    else:
        operands = arguments(T=T, H=H, Hv=Hv)[:1]
        function = functools.partial(everything, is_causal=masking == "causal")
    has_short_walks = {"none": 2048, "causal": 4096, "everything": T}[masking] >= T
    both_passes = WITHOUT_FINISH if H <= 128 and has_short_walks else BOTH_PASSES
    if H == 192 or (H == 256 and masking == "everything"):
        both_passes = WITH_REDUCTION
    assert kernels(jax.jit(function).lower(*operands).compile()) == both_passes
    inference = functools.partial(jflash.attention, **function.keywords)
    assert kernels(jax.jit(inference).lower(*operands[0][:3]).compile()) == ["forward"]
    assert_fast(ptxas_report(), kernels=3 + ("reduction" in both_passes))


@pytest.mark.parametrize("H", [64, 128, 256])
def test_legs_are_fast(H, ptxas_report):
    function = functools.partial(everything, is_causal=True)
    jax.jit(function).lower(*arguments(T=16387, K=4, H=H)).compile()
    assert_fast(ptxas_report(), kernels=2)


@pytest.mark.parametrize(("T", "H"), [(1, 128), (8, 64), (32, 128), (4, 256)])
def test_decoding_is_fast_and_no_copy(T, H, ptxas_report):
    def step(query, cache, lengths):
        options = {"query_offset": lengths - T, "key_value_seq_lengths": lengths}
        return jflash.attention(query, cache, cache, is_causal=True, **options)

    (query, cache, *_), lengths = arguments(T=T, S=32768, K=4, H=H)
    compiled = jax.jit(step).lower(query, cache, lengths).compile()
    assert kernels(compiled) == (["narrow"] if T == 1 else ["combine", "forward"])
    assert not re.search(r"= bf16\S+ (transpose|copy)\(", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 2**25  # Two splits for each block.
    assert_fast(ptxas_report(), kernels=1)


@pytest.mark.parametrize("H", [64, 128, 256])
@pytest.mark.parametrize("cache", ["plain", "pages_of_1", "int8", "invariant"])
@pytest.mark.parametrize("tokens", [None, 2048], ids=["decoding", "mixed"])
def test_serving_is_fast(tokens, cache, H, ptxas_report):
    page = 1 if cache == "pages_of_1" else 16
    pool = jax.ShapeDtypeStruct(
        (2**19 // page, page, 8, H), "int8" if cache == "int8" else "bfloat16"
    )
    scale = jax.ShapeDtypeStruct(pool.shape[:3], "float32") if cache == "int8" else None
    integers = [(64, 8192 // page), (64,), *[(65,)] * bool(tokens)]

    def step(query, pool, scale, *integers):
        options = {
            "key_scale": scale,
            "value_scale": scale,
            "batch_invariant": cache == "invariant",
        }
        return jflash.paged_attention(query, pool, pool, *integers, **options)

    query = jax.ShapeDtypeStruct((tokens or 64, 32, H), "bfloat16")
    operands = query, pool, scale, *(jax.ShapeDtypeStruct(x, "int32") for x in integers)
    compiled = h200.lower(jax.jit(step), operands).compile()
    is_narrow = not tokens and cache != "invariant"
    assert kernels(compiled) == (["narrow"] if is_narrow else ["combine", "forward"])
    assert_fast(ptxas_report(), kernels=1)


@pytest.mark.parametrize("kind", ["none", "causal", "lengths", "dropout", "soft cap and sinks"])
@pytest.mark.parametrize(("T", "H", "Hv"), [(16384, 512, 512), (2051, 576, 512), (4096, 320, 256)])
def test_wide_heads_are_fast(T, H, Hv, kind, ptxas_report):
    def both(inputs, lengths):
        options = {"is_causal": kind != "none"}
        if kind == "lengths":
            options |= {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
        results = with_term(kind, inputs, lengths, **options)
        return results, jflash.attention(*inputs[:3], **options)

    compiled = jax.jit(both).lower(*arguments(T=T, K=4, H=H, Hv=Hv)).compile()
    assert kernels(compiled) == ["forward"] * 2 + ["reduction"] * 3
    assert_fast(ptxas_report(), kernels=5)


@pytest.mark.parametrize("cache", ["plain", "pages_of_16", "pages_of_1", "e4m3", "invariant"])
@pytest.mark.parametrize(("queries", "N"), [(1, 128), (2, 128), (1, 16)])
def test_latents_are_fast_and_no_copy(queries, N, cache, ptxas_report):
    page = {"pages_of_16": 16, "pages_of_1": 1}.get(cache, 64)
    dtype = "float8_e4m3fn" if cache == "e4m3" else "bfloat16"
    pool = jax.ShapeDtypeStruct((2**19 // page, page, 1, 576), dtype)
    integers = [(64, 8192 // page), (64,), *[(65,)] * (queries > 1)]

    def step(query, pool, *integers):
        options = {"value_size": 512, "batch_invariant": cache == "invariant"}
        return jflash.paged_attention(query, pool, None, *integers, **options)

    query = jax.ShapeDtypeStruct((64 * queries, N, 576), "bfloat16")
    operands = query, pool, *(jax.ShapeDtypeStruct(x, "int32") for x in integers)
    compiled = h200.lower(jax.jit(step), operands).compile()
    assert kernels(compiled) == ["combine", "forward"]
    assert compiled.memory_analysis().temp_size_in_bytes < 2**27  # The splits' results.
    assert_fast(ptxas_report(), kernels=1)


@pytest.mark.parametrize(("H", "Hv"), [(64, 64), (128, 128), (192, 128), (256, 256)])
def test_parts_of_groups_are_fast(H, Hv, ptxas_report):
    inputs, _ = arguments(K=2, H=H, Hv=Hv)
    jax.jit(functools.partial(everything, is_causal=True)).lower(inputs).compile()
    assert_fast(ptxas_report(), kernels=2 + (H == 192))


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (dict(S=77, H=64), {}),
        (dict(T=1000), {"is_causal": True}),
        (dict(T=4000), {"is_causal": True, "reproducible": True}),
    ],
    ids=["one tile of keys", "short", "reproducible"],
)
def test_the_backward_kernel_finishes_dq(shape, options, ptxas_report):
    inputs, _ = arguments(**shape)
    compiled = jax.jit(functools.partial(everything, **options)).lower(inputs).compile()
    assert kernels(compiled, without=()) == WITHOUT_FINISH
    assert_fast(ptxas_report(), kernels=2)


@pytest.mark.parametrize("kind", ["documents", "blocks", "every kind"])
@pytest.mark.parametrize("H", [64, 128, 256])
def test_machine_code_with_masks_is_fast(H, kind, ptxas_report):
    def masked(inputs, _):
        ids, layout = (
            inputs.d_lse[..., 0].astype(int),
            inputs.d_lse[0, :32, :1] > jnp.arange(32)[None],
        )
        mask = (
            masks.Blocks(layout, 128) if kind == "blocks" else masks.Causal() & masks.Segments(ids)
        )
        if kind == "every kind":
            mask |= masks.Prefix(4) & masks.FromFunction(lambda b, n, i, j: (i + j) % 3 == 0)
        return everything(inputs, mask=mask)

    expected = WITH_REDUCTION if H > 128 else WITHOUT_FINISH
    assert kernels(jax.jit(masked).lower(*arguments(K=4, H=H)).compile()) == expected
    # Four tests do not quite fit the 160 registers of three warpgroups, but no tile may spill.
    most = 127 if (H, kind) == (64, "every kind") else MOST_SPILLED_BYTES
    assert_fast(ptxas_report(), 2 + (H > 128), most)


def with_term(name, inputs, _, **options):
    """Takes its arrays from the inputs, so that they are traced. Only a bias is learned."""
    per_head, bias = inputs.d_lse[0, 0], inputs.d_lse[0, :, 0, None] * inputs.d_lse[0, None, :, 1]
    options |= {
        "dropout": {"dropout_rate": 0.1, "dropout_key": jax.random.key(0)},
        "soft cap and sinks": {"logits_soft_cap": 50, "sinks": per_head},
        "score_mod": {"score_mod": lambda s, b, n, i, j: s - per_head[n] * abs(i - j)},
        "reproducible": {"reproducible": True},
    }.get(name, {})
    attend = functools.partial(jflash.attention, return_residual=True, **options)
    return with_gradients(attend, inputs, *[bias.astype(jnp.bfloat16)] * (name == "bias"))


@pytest.mark.parametrize(
    "name", ["dropout", "soft cap and sinks", "score_mod", "reproducible", "bias"]
)
@pytest.mark.parametrize(("H", "is_causal"), [(64, False), (64, True), (128, True), (256, True)])
def test_machine_code_with_terms_is_fast(H, is_causal, name, ptxas_report):
    others = {
        "reproducible": WITH_REDUCTION if H > 128 else WITHOUT_FINISH,
        # The tiles that a bias hides make a traced schedule, as a mask's do.
        "bias": [*(WITHOUT_FINISH if H == 128 else BOTH_PASSES), "bias"],
    }
    expected = sorted(others.get(name, BOTH_PASSES))
    function = functools.partial(with_term, name, is_causal=is_causal)
    compiled = jax.jit(function).lower(*arguments(K=4, H=H)).compile()
    assert kernels(compiled) == expected
    assert_fast(ptxas_report(), len(set(expected) - SMALL))


def with_t5(attend, query, table, *more):
    def loss(query, table):
        score_mod = closure(t5(table.shape[1]), {"table": table})
        return attend(query, query, query, *more, score_mod=score_mod).astype(jnp.float32).sum()

    return jax.value_and_grad(loss, (0, 1))(query, table)


def test_t5_is_fast_in_linear_memory(ptxas_report):
    def compiled(T):
        operands = arguments(T=T, H=64)[0].query, jax.ShapeDtypeStruct((32, 16), jnp.float32)
        return h200.lower(jax.jit(functools.partial(with_t5, jflash.attention)), operands).compile()

    short = compiled(2**13)
    assert kernels(short) == sorted([*WITH_REDUCTION, "diagonals"])
    assert_fast(ptxas_report(), kernels=4)
    sizes = [x.memory_analysis().temp_size_in_bytes for x in (short, compiled(2**17))]
    # The long call loops over bands, and so keeps a few more arrays alive at once.
    assert sizes[1] < 1.25 * 16 * sizes[0]


def test_t5_on_packed_sequences_avoids_the_assemblers_fault(tmp_path):
    shapes = ((2000, 4, 64), jnp.bfloat16), ((32, 4), jnp.float32), ((9,), jnp.int32)
    function = jax.jit(functools.partial(with_t5, jflash.attention_varlen))
    lowered = h200.lower(function, [jax.ShapeDtypeStruct(*x) for x in shapes])
    assert not any(map(assembler.endangered_negations, assembler.ptx_of_xla(lowered, tmp_path)))


def test_triangle_attention_is_fast(ptxas_report):
    jax.jit(functools.partial(with_term, "bias")).lower(*arguments(T=768, H=32)).compile()
    assert_fast(ptxas_report(), kernels=3)


@pytest.mark.parametrize("shape", [(1, 1), (2, 2)])
def test_layers_of_one_shape_compile_once(shape, ptxas_report):
    def three_layers(inputs):
        def model(q, k, v):
            for _ in range(3):
                q, lse = jflash.attention(q, k, v, is_causal=True, return_residual=True)
            return q, lse

        return with_gradients(model, inputs)

    compiled = jax.jit(three_layers).lower(arguments(shape, T=640)[0]).compile()
    assert kernels(compiled) == sorted(3 * WITHOUT_FINISH)
    assert ptxas_report().count("Compiling entry function 'jflash") == len(WITHOUT_FINISH)


@pytest.mark.parametrize("masking", ["none", "causal", "long"])
@pytest.mark.parametrize(("H", "Hv"), [(64, 64), (128, 128), (96, 96), (128, 64), (40, 40)])
@pytest.mark.parametrize("way", [ways.jvp, ways.forward_over_reverse])
def test_derivatives_are_fast(way, H, Hv, masking, ptxas_report):
    """The second way's kernel for tangents also serves MeanFlow, and has legs in long rows."""
    T, K = (16387, 4) if masking == "long" else (4096, 16)
    inputs, _ = arguments(T=T, K=K, H=H, Hv=Hv)
    found = kernels(derivative(way, inputs, is_causal=masking != "none"), without=SMALL)
    assert found == (
        ["tangent"] if way is ways.jvp else ["backward", *["curvature"] * 2, "tangent"]
    )
    has_full_legs = way is not ways.jvp and (Hv, masking) == (128, "long")
    assert_fast(ptxas_report(), len(found), most=127 if has_full_legs else MOST_SPILLED_BYTES)


@pytest.mark.parametrize("H", [64, 128])
@pytest.mark.parametrize("case", ["lengths", "every_mask", "dropout", "every_term"])
@pytest.mark.parametrize("way", [ways.jvp, ways.forward_over_reverse])
def test_derivatives_with_masks_and_terms_are_fast(way, case, H, ptxas_report):
    function, operands = oracle.program(cases.sample(f"ragged_{case}_{H}", way, jnp.bfloat16))
    h200.lower(jax.jit(lambda *x: function(*x)[1::2]), operands).compile()
    # Dropout's words leave the kernel for second derivatives short of registers.
    spills = way is not ways.jvp and case in ("dropout", "every_term")
    assert_fast(ptxas_report(), 1 if way is ways.jvp else 3, 384 if spills else MOST_SPILLED_BYTES)


@pytest.mark.parametrize("way", [ways.jvp, ways.forward_over_reverse])
def test_a_tangent_that_is_left_out_takes_its_products_along(way, ptxas_report):
    def products(along):
        derivative(way, arguments(T=1024, H=64)[0], along)
        name = "jflash_tangent" if way is ways.jvp else "jflash_curvature"
        entries = [x for x in ptxas_report().split(".entry ") if x.startswith(name)]
        return sum(x.count("wgmma.mma_async") for x in entries)

    subsets = ["value"], ["query"], ["query", "key"], ["query", "key", "value"]
    counts = list(map(products, subsets))
    assert 0 < counts[0] < counts[1] < counts[2] < counts[3], counts
