"""Compiles the Hopper kernels to machine code, which needs no GPU."""

import functools
import importlib
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jflash
from jflash import masks
from tests.support import h200, oracle, term_cases
from tests.support.cases import CASES
from tests.support.hopper import assembler, machine_code
from tests.support.oracle import Inputs, with_gradients
from tests.support.with_reference import modifier, normal
from tests.transforms import test_sharding
from tests.transforms.test_sharding import BY_BATCH_AND_HEAD, collectives, mesh_of

#: A few spilled words stay outside the inner loops. A spilled tile is 128 bytes at least.
MOST_SPILLED_BYTES = 64
BOTH_PASSES = ["backward", "delta", "finish", "forward"]
SMALL = {"delta", "finish", "join", "spoil"}


def arguments(shape=(1, 1), kind=AxisType.Auto, T=4096, K=16, H=128, Hv=None, S=None):
    target = (pathlib.Path(__file__).parents[2] / "support/h200.txtpb").read_text()
    topology = f"1x1x{shape[0] * shape[1]}"
    found = topologies.get_topology_desc(platform="cuda", target_config=target, topology=topology)
    mesh = mesh_of(kind, shape, found.devices)

    def array(*shape, dtype=jnp.bfloat16, spec=BY_BATCH_AND_HEAD):
        return jax.ShapeDtypeStruct((4, *shape), dtype, sharding=NamedSharding(mesh, spec))

    S, Hv = S or T, Hv or H
    tensors = array(T, 16, H), array(S, K, H), array(S, K, Hv), array(T, 16, Hv)
    return Inputs(*tensors, array(T, 16, dtype=jnp.float32)), array(dtype=jnp.int32, spec=P("data"))


def everything(inputs, lengths=None, **options):
    both = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
    attend = functools.partial(jflash.attention, return_residual=True, **both, **options)
    return with_gradients(attend, inputs)


def kernels(compiled, without=("spoil",)):
    calls = re.findall(
        r'custom_call_target="mosaic_gpu.*?jflash_([a-z]+)(?:/|_mosaic)', compiled.as_text()
    )
    return sorted(x for x in calls if x not in without)


@pytest.fixture
def nothing_cached():
    h200.forget_kernels()


@pytest.fixture
def ptxas_report(compiler, nothing_cached, monkeypatch, capfd):
    """The kernels' PTX, what ptxas printed, and the machine code."""
    importlib.import_module("jax.experimental.mosaic.gpu")  # It sets the next variable.
    monkeypatch.setenv("MOSAIC_GPU_CUDA_ROOT", str(assembler.FROM_PIP))  # For nvdisasm.
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTX", "1")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_PTXAS", "1")
    monkeypatch.setenv("MOSAIC_GPU_DUMP_SASS", "1")
    return lambda: "".join(capfd.readouterr())


def assert_fast(report, kernels, most=MOST_SPILLED_BYTES):
    """`kernels` counts the large ones. JAX 0.12 keeps a small one that another test compiled."""
    names = re.findall(r"Compiling entry function 'jflash_([a-z]+)", report)
    assert len([x for x in names if x not in SMALL]) == kernels, report
    spills = [int(size) for size in re.findall(r"stack frame, (\d+) bytes spill stores", report)]
    assert len(spills) == len(names), report
    assert max(spills) <= most, report
    assert "Potential Performance Loss" not in report  # Serialised wgmma, or ignored setmaxnreg.
    assert "HGMMA" in report, "needs nvdisasm"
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
    ],
)
def test_machine_code_is_fast(T, H, Hv, masking, ptxas_report):
    if masking == "everything":
        operands = arguments(T=T + 3, K=4, H=H, Hv=Hv)
        function = functools.partial(everything, is_causal=True, local_window_size=500)
    else:
        operands = arguments(T=T, H=H, Hv=Hv)[:1]
        function = functools.partial(everything, is_causal=masking == "causal")
    assert kernels(jax.jit(function).lower(*operands).compile()) == BOTH_PASSES
    inference = functools.partial(jflash.attention, **function.keywords)
    assert kernels(jax.jit(inference).lower(*operands[0][:3]).compile()) == ["forward"]
    assert_fast(ptxas_report(), kernels=3)


@pytest.mark.parametrize("H", [64, 128, 256])
def test_legs_are_fast(H, ptxas_report):
    function = functools.partial(everything, is_causal=True)
    jax.jit(function).lower(*arguments(T=16387, K=4, H=H)).compile()
    assert_fast(ptxas_report(), kernels=2)


@pytest.mark.parametrize(("T", "H"), [(1, 128), (8, 64), (32, 128), (4, 256)])
def test_decoding_is_two_fast_kernels_and_no_copy(T, H, ptxas_report):
    def step(query, cache, lengths):
        options = {"query_offset": lengths - T, "key_value_seq_lengths": lengths}
        return jflash.attention(query, cache, cache, is_causal=True, **options)

    (query, cache, *_), lengths = arguments(T=T, S=32768, K=4, H=H)
    compiled = jax.jit(step).lower(query, cache, lengths).compile()
    assert kernels(compiled) == ["forward", "join"]
    assert not re.search(r"= bf16\S+ (transpose|copy)\(", compiled.as_text())
    assert compiled.memory_analysis().temp_size_in_bytes < 2**25  # Two pieces for each block.
    assert_fast(ptxas_report(), kernels=1)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        (dict(T=64, S=32768), {"bias": normal(16, 1, 32768)}),
        ({}, {"mask": masks.Causal() & (masks.Window(256, 0) | masks.Prefix(4))}),
    ],
    ids=["a bias by head and key", "a global column"],
)
def test_packs_and_pieces_take_little_memory(shape, options, compiler):
    inputs, _ = arguments(**shape)
    if "mask" in options:
        inputs = jax.tree.map(lambda x: x.update(shape=(1, 2**19, 1, *x.shape[3:])), inputs)
    compiled = jax.jit(functools.partial(everything, **options)).lower(inputs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * inputs.query.size + 2**25


@pytest.mark.parametrize(("T", "K", "bias"), [(64, 4, (4, 16, 1)), (8, 1, (4, 1, 8))])
def test_a_packed_bias_stays_smaller_than_the_cache(T, K, bias, compiler):
    (q, k, *_), lengths = arguments(T=T, S=32768, K=K)
    bias = lengths.update(shape=(*bias, 32768), dtype=jnp.float32)
    compiled = jax.jit(jflash.attention).lower(q, k, k, bias).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 3 * k.size


def test_groups_stay_whole_on_more_keys_than_queries(compiler):
    inputs, _ = arguments(S=2**17, K=2)
    function = functools.partial(everything, is_causal=True, query_offset=2**17 - 4096)
    compiled = jax.jit(function).lower(inputs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * inputs.query.size


@pytest.mark.parametrize(("H", "Hv"), [(64, 64), (128, 128), (192, 128), (256, 256)])
def test_parts_of_groups_are_fast(H, Hv, ptxas_report):
    inputs, _ = arguments(K=2, H=H, Hv=Hv)
    jax.jit(functools.partial(everything, is_causal=True)).lower(inputs).compile()
    assert_fast(ptxas_report(), kernels=2)


def test_few_queries_in_a_large_batch_take_little_memory(compiler):
    q, k, *_ = (x.update(shape=(4096, *x.shape[1:])) for x in arguments(T=64, S=512, H=64)[0])
    compiled = jax.jit(jflash.attention).lower(q, k, k).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < q.size / 4


@pytest.mark.parametrize("name", [x for x in CASES if "decode" in x or "few" in x])
def test_packs_and_pieces_lower(name, compiler):
    assert_lowers(*CASES[name])


def test_only_traced_lengths_are_checked_and_in_place(compiler):
    def attend(query, lengths):
        return jflash.attention(query, query, query, key_value_seq_lengths=lengths)

    (query, *_), lengths = arguments(T=1024, H=64)
    traced = jax.jit(attend).lower(query, lengths).compile()
    assert kernels(traced, without=()) == ["forward", "spoil"]
    assert traced.memory_analysis().temp_size_in_bytes < query.size // 8
    known = jax.jit(lambda query: attend(query, np.arange(4))).lower(query)
    assert "jflash_spoil" not in known.as_text(debug_info=True)


def test_one_tile_of_keys_needs_no_accumulator(ptxas_report):
    inputs, _ = arguments(S=77, H=64)
    assert kernels(jax.jit(everything).lower(inputs).compile()) == ["backward", "forward"]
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

    assert kernels(jax.jit(masked).lower(*arguments(K=4, H=H)).compile()) == BOTH_PASSES
    # Four tests do not quite fit the 160 registers of three warpgroups, but no tile may spill.
    assert_fast(ptxas_report(), 2, 127 if (H, kind) == (64, "every kind") else MOST_SPILLED_BYTES)


@pytest.mark.parametrize("first", [0, 1], ids=["learned", "fixed"])
def test_xla_does_not_transpose_a_whole_bias(first, compiler):
    def loss(bias, x):
        return jflash.attention(x, x, x, bias, implementation="xla").sum()

    x = arguments(T=8192, H=32)[0].query
    bias = jax.ShapeDtypeStruct((4, 16, 8192, 8192), x.dtype, sharding=x.sharding)
    compiled = jax.jit(jax.grad(loss, range(first, 2))).lower(bias, x).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < bias.size / 2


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
    others = {"reproducible": ["backward", "forward", "sweep"], "bias": [*BOTH_PASSES, "bias"]}
    expected = sorted(others.get(name, BOTH_PASSES))
    function = functools.partial(with_term, name, is_causal=is_causal)
    compiled = jax.jit(function).lower(*arguments(K=4, H=H)).compile()
    assert kernels(compiled) == expected
    assert_fast(ptxas_report(), len(set(expected) - SMALL))


@pytest.mark.parametrize("name", term_cases.TERM_CASES)
def test_every_case_of_the_terms_lowers(name, compiler):
    """Each release of JAX refuses other operations, and a GPU may have only one of them."""
    assert_lowers(*term_cases.TERM_CASES[name])


def assert_lowers(shape, options):
    on_the_gpu = NamedSharding(arguments()[1].sharding.mesh, P())
    function = functools.partial(oracle.run, implementation="hopper", **options)
    lowered = jax.jit(function).lower(
        jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=on_the_gpu),
            oracle.draw(jnp.bfloat16, **shape),
        )
    )
    assert lowered.as_text().count("@mosaic_gpu") >= 2


@pytest.mark.parametrize("H", [128, 256])
def test_every_term_fits_into_shared_memory(H, compiler):
    def many_tables(s, b, n, i, j):
        return sum((s * (i % m) + j % m for m in range(3, 7)), s)

    def function(inputs, arrays):
        options = term_cases.everything(4, 16, 256, 256) | {"reproducible": True}
        options |= {
            "score_mod": modifier(lambda _, *at: many_tables(*at)),
            "scale": arrays["sinks"][0],
        }
        return with_gradients(functools.partial(oracle.attend, **options), inputs, arrays)

    arrays = {"bias": normal(256, 256), "sinks": normal(16)}
    assert len(kernels(jax.jit(function).lower(arguments(T=256, H=H)[0], arrays).compile())) == 4


@pytest.mark.parametrize("shape", [(1, 1), (2, 2)])
def test_layers_of_one_shape_compile_once(shape, ptxas_report):
    def three_layers(inputs):
        def model(q, k, v):
            for _ in range(3):
                q, lse = jflash.attention(q, k, v, is_causal=True, return_residual=True)
            return q, lse

        return with_gradients(model, inputs)

    compiled = jax.jit(three_layers).lower(arguments(shape, T=640)[0]).compile()
    assert kernels(compiled) == sorted(3 * BOTH_PASSES)
    assert ptxas_report().count("Compiling entry function 'jflash") == len(BOTH_PASSES)


def test_layers_share_a_schedule_and_an_accumulator(compiler):
    def compiled(layers):
        def model(inputs, _):
            ids = inputs.d_lse[..., 0].astype(int)

            def stack(q, k, v):
                for _ in range(layers):
                    q, lse = jflash.attention(q, k, v, segment_ids=ids, return_residual=True)
                return q, lse

            return with_gradients(stack, inputs)

        return jax.jit(model).lower(*arguments(K=1)).compile()

    two, six = compiled(2), compiled(6)
    assert two.as_text().count(" sort(") == six.as_text().count(" sort(") > 0
    added = six.memory_analysis().temp_size_in_bytes - two.memory_analysis().temp_size_in_bytes
    output_bytes = 4 * 4096 * 16 * 128 * 2
    assert added < 4 * 2.5 * output_bytes  # A layer keeps its output and the remainder.


def on_four_gpus(how, **options):
    operands = arguments((2, 2), AxisType.Explicit if "explicit" in how else AxisType.Auto, K=4)
    function = functools.partial(everything, **options)
    if "shard_map" in how:
        spec = P("data") if "explicit" in how else BY_BATCH_AND_HEAD
        specs = {"in_specs": (spec, P("data")), "out_specs": spec, "axis_names": set(spec) - {None}}
        function = jax.shard_map(function, mesh=operands[1].sharding.mesh, **specs)
    return jax.jit(function).lower(*operands).compile()


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map", "shard_map, explicit heads"])
def test_four_gpus_need_no_collective(how, compiler):
    compiled = on_four_gpus(how, is_causal=True)
    assert kernels(compiled) == BOTH_PASSES
    assert not collectives(compiled)


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_four_gpus_need_no_collective_for_masks_terms_and_vmap(how, compiler):
    kind = AxisType.Explicit if how == "explicit" else AxisType.Auto
    mesh, inputs = (
        arguments((2, 2), kind)[1].sharding.mesh,
        oracle.draw(jnp.bfloat16, 4, 70, 70, 4, 2, 64),
    )
    arrays = (
        jax.tree.map(lambda x: x[None].repeat(2, 0), inputs),
        test_sharding.IDS,
        test_sharding.LAYOUT,
    )
    operands = jax.tree.map(
        lambda spec, tree: jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec)),
            tree,
        ),
        test_sharding.ALL_SPECS,
        (*arrays, *oracle.learned(test_sharding.ALL_TERMS)),
    )
    compiled = test_sharding.all_on_a_mesh(how, mesh).lower(*operands).compile()
    assert kernels(compiled) == ["backward", "forward"]
    assert not collectives(compiled)


def test_a_ring_of_four_gpus_sends_while_it_computes(compiler):
    mesh, spec = arguments((1, 4))[1].sharding.mesh, P(None, "model")
    inputs = jax.tree.map(
        lambda x: x.update(sharding=NamedSharding(mesh, spec)), arguments(T=32768, K=4)[0]
    )
    options = {"order": "zigzag", "is_causal": True, "return_residual": True}

    def ring(q, k, v):
        ids = q[..., 0, 0].astype(int)
        return jflash.ring_attention(q, k, v, axis_name="model", segment_ids=ids, **options)

    mapped = jax.shard_map(ring, mesh=mesh, in_specs=spec, out_specs=spec)
    compiled = jax.jit(functools.partial(with_gradients, mapped)).lower(inputs).compile()
    assert kernels(compiled) == BOTH_PASSES
    assert collectives(compiled) == {"collective-permute"}
    # The loop over a step's kernels stands between the start and the end of the keys' transfer.
    start = r"= \(\((\w+\[[\d,]+\]).* collective-permute-start\(.*\n"
    overlap = start + r"(?:(?!.*-done\().*\n)*?.* while\("
    assert re.findall(overlap, compiled.as_text()) == ["bf16[4,8192,4,256]", "f32[4,8192,4,512]"]


@pytest.mark.parametrize(("names", "count"), [((), 2), (jflash.RESIDUAL_NAMES, 1)])
def test_named_residuals_save_a_kernel(names, count, compiler):
    policy = jax.checkpoint_policies.save_only_these_names(*names)
    attend = functools.partial(jflash.attention, is_causal=True, return_residual=True)
    function = functools.partial(with_gradients, jax.checkpoint(attend, policy=policy))
    assert kernels(jax.jit(function).lower(arguments()[0]).compile()).count("forward") == count


@pytest.mark.parametrize(
    "setting",
    [
        jax.enable_x64,
        jax.checking_leaks,
        functools.partial(jax.numpy_rank_promotion, "raise"),
        functools.partial(jax.numpy_dtype_promotion, "strict"),
    ],
    ids=["x64", "leaks", "rank", "dtype"],
)
@pytest.mark.parametrize("is_decoding", [False, True])
def test_under_a_setting_of_jax(setting, is_decoding, compiler, nothing_cached):
    inputs, lengths = arguments(T=2 if is_decoding else 4096, S=4096, K=4, H=64)
    with setting():
        lowered = jax.jit(functools.partial(everything, is_causal=True)).lower(inputs, lengths)
    assert kernels(lowered.compile()) == BOTH_PASSES + ["join"] * is_decoding
