"""The fuzzer itself."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from tests.fuzz import calls, command, derivatives, distributions, serving, trials
from tests.fuzz.workers import Outcome
from tests.support import sequences
from tests.support.derivatives import ways
from tests.support.embedded import programs
from tests.support.embedded.derivatives import places


def test_seeds_repeat_and_draw_everything():
    drawn = [trials.draw(seed) for seed in range(300)]
    assert [str(trials.draw(seed)) for seed in range(20)] == list(map(str, drawn[:20]))
    assert {x.implementation for x in drawn} == {"hopper", "triton", "xla", None}
    assert {x.dtype for x in drawn} == {jnp.bfloat16, jnp.float16, jnp.float32}
    assert {(x.program, x.mode) for x in drawn} > set(programs.SURROUNDINGS)
    masks = "mask is_causal local_window_size segment_ids query_offset cu_seqlens_q cu_seqlens_k"
    terms = "bias logits_soft_cap alibi_slopes score_mod sinks dropout_rate dropout_key scale"
    others = "query_seq_lengths key_value_seq_lengths reproducible"
    assert {name for x in drawn for name in x.options} == set(f"{masks} {terms} {others}".split())


def small(seed, **options):
    shape = dict(B=1, T=40, S=70, N=2, K=1, H=16, Hv=16)
    return trials.Trial(seed, "xla", jnp.bfloat16, None, shape, options, "map", "grad_inside", 2)


@pytest.mark.parametrize("kind", dict.fromkeys(distributions.DISTRIBUTIONS))
def test_each_distribution_passes_and_shows_a_planted_fault(kind, monkeypatch):
    def too_small(*arguments, usual=jflash.attention, **options):
        out, lse = usual(*arguments, **options)
        return 0.9 * out, lse

    monkeypatch.setattr(distributions, "DISTRIBUTIONS", [kind])
    monkeypatch.setattr(trials, "draw", lambda seed: small(seed, key_value_seq_lengths=50))
    assert command.attempt(0) == Outcome(0, "passed", "xla")
    monkeypatch.setattr(jflash, "attention", too_small)
    _, verdict, detail = command.attempt(0)
    assert verdict == "wrong"
    assert f"on {kind.__name__} inputs" in detail


def test_packed_sequences():
    options = calls.packing(np.random.default_rng(0), T=40, S=70, N=2)
    assert trials.check(small(0, **options)) == "xla"


def test_serving_seeds_repeat_and_draw_everything():
    seeds = [seed for seed in range(1200) if command.kind_of(seed) is serving]
    drawn = list(map(serving.draw, seeds))
    assert [str(serving.draw(seed)) for seed in seeds[:20]] == list(map(str, drawn[:20]))
    assert {x.call for x in drawn} == set(sequences.CALLS)
    assert {"queries" in x.shape for x in drawn} == {True, False}
    assert {x.shape["page"] for x in drawn} == set(serving.PAGE_SIZES)
    stored = {kind for x in drawn for kind in x.shape.get("stored", ())}
    assert stored == {None, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.int8}
    masks = {type(x.options["mask"].mask).__name__ for x in drawn if "mask" in x.options}
    assert masks == {"Tree", "Union", "Blocks", "FromFunction", "Selected"}
    assert any("batch_invariant" in x.options for x in drawn)


def test_wide_seeds_draw_every_size_and_latents():
    seeds = itertools.islice(command.seeds_for(1000, 0, only=calls.is_wide), 400)
    drawn = [command.kind_of(seed).draw(seed) for seed in seeds]
    assert {(x.shape["H"], x.shape["Hv"]) for x in drawn} == set(calls.WIDE_HEADS)
    latents = [x for x in drawn if x.shape.get("latent")]
    assert {x.call for x in latents} == set(sequences.CALLS)
    assert {x.shape["N"] for x in latents} > {16, 128}
    assert {"stored" in x.shape for x in latents} == {True, False}


@pytest.mark.parametrize(("factor", "message"), [(0.9, "largest true"), (1 + 2**-22, "not equal")])
def test_a_serving_trial_shows_a_planted_fault(factor, message, monkeypatch):
    """The small one is accurate enough, but not invariant."""

    def faulty(*arguments, usual=jflash.paged_attention, **options):
        out, lse = usual(*arguments, **options)
        return (factor if options["key_pages"].shape[1] == 5 else 1) * out, lse

    shape = dict(keys=np.array([40, 9, 17]), page=5, N=2, K=1, H=16)
    call = {"batch_invariant": True}, "paged_attention", "map", 2
    monkeypatch.setattr(
        serving, "draw", lambda x: serving.Trial(x, "xla", jnp.float32, None, shape, *call)
    )
    assert command.attempt(3) == Outcome(3, "passed", "xla")
    monkeypatch.setattr(jflash, "paged_attention", faulty)
    _, verdict, detail = command.attempt(3)
    assert verdict == "wrong"
    assert message in detail


def test_derivative_seeds_repeat_and_draw_everything():
    seeds = list(itertools.islice(command.seeds_for(1000, 0, only=derivatives.is_chosen), 400))
    drawn = [command.kind_of(seed).draw(seed) for seed in seeds]
    assert [str(derivatives.draw(seed)) for seed in seeds[:20]] == list(map(str, drawn[:20]))
    in_layers = {(x.way, x.call.mode) for x in drawn if x.call.program == "layers"}
    assert in_layers == {(way, place) for way in ways.WAYS.values() for place in places(way)}
    assert {x.call.program for x in drawn} == set(programs.PROGRAMS)
    assert {x.call.is_varlen for x in drawn} == {True, False}
    arrays = "query", "key", "value", "d_out", "d_lse", "bias", "alibi_slopes", "sinks", "table"
    assert {name for x in drawn for name in x.along} >= set(arrays)
    assert {len(x.along) for x in drawn} >= {1, 2, 3, 4, 5}


def test_a_derivative_trial_shows_a_planted_fault(monkeypatch):
    """Its output is right, and only the tangent is not."""

    def faulty(*arguments, usual=jflash.attention, **options):
        out, lse = usual(*arguments, **options)
        return out - (out - jax.lax.stop_gradient(out)) / 8, lse

    def draw(seed):
        call = small(seed, key_value_seq_lengths=50)._replace(program="layers", mode="outside")
        return derivatives.Trial(call, ways.jvp, ("key", "value"))

    monkeypatch.setattr(derivatives, "draw", draw)
    assert command.attempt(6) == Outcome(6, "passed", "xla")
    monkeypatch.setattr(jflash, "attention", faulty)
    _, verdict, detail = command.attempt(6)
    assert verdict == "wrong"
    assert "the tangent of out" in detail


def test_a_replay_from_the_command_line(capsys):
    assert command.main(["--seed", "29"]) == 0
    assert capsys.readouterr().out.startswith("1 passed")


def test_the_report_names_each_failure(capsys):
    passed = [Outcome(0, "passed", "hopper"), Outcome(4, "passed", "hopper")]
    assert command.report(passed)
    assert not command.report([])
    failed = [Outcome(5, "hung", ""), Outcome(1, "crashed", "Why."), Outcome(2, "hung", "")]
    assert not command.report(passed + failed)
    printed = capsys.readouterr().out
    assert f"Seed 1, crashed: {trials.draw(1)}\nWhy." in printed
    assert printed.endswith("2 passed (hopper 2), 3 failed\n2 hung: 2 5\n1 crashed: 1\n")
