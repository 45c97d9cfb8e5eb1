"""Every suite lists its cases, and those with work of their own run at tiny sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from benchmarks import machine
from benchmarks.attention import Attention, Shape
from benchmarks.suites import SUITES, bandwidth, max_logits, ring, sparse, wide
from tests.benchmarks.in_process import measured, statuses

pytestmark = pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")


@pytest.mark.parametrize("name", SUITES)
def test_cases_have_names_of_their_own_and_jflash_first(name):
    if lacking := machine.missing(SUITES[name].packages):
        pytest.skip(f"needs {lacking}")
    cases = SUITES[name].cases()
    assert len({case.name for case in cases}) == len(cases)
    firsts = [next(iter(case.contenders.items())) for case in cases if case.group != "card"]
    assert {(name, contender.role) for name, contender in firsts} == {("jflash", "jflash")}


CAUSAL = np.tril(np.ones((1, 2, 2), int))


@pytest.mark.parametrize(
    "case",
    [
        sparse.operation_case("bsr_dense_mm", 128, 16, (128, 8)),
        sparse.operation_case("sampled_addmm", 128, 16, (128, 8), (8, 128)),
        bandwidth.bsr_softmax(128, 16, 2),
        bandwidth.packed_softmax("backward", CAUSAL, 1, is_causal=True, is_backward=True),
        bandwidth.postprocess(1, 2, 128, 32),
    ],
    ids=lambda case: case.name,
)
def test_sparse(case):
    assert statuses(case, "jflash") == {"jflash": {"right"}}


def test_ring():
    case = ring.ring_case(Shape.of(B=1, T=16, N=2, K=1, H=16))
    assert statuses(case, "jflash") == {"jflash": {"right"}}


def test_wide():
    case = wide.wide_case("tiny", Attention(Shape.of(B=1, T=16, N=2, K=1, H=512), causal=True))
    assert statuses(case, "XLA") == {"XLA": {"right"}}


def test_max_logits():
    case = max_logits.max_logits_case("tiny", Attention(Shape.of(B=1, T=16, N=2, H=16)))
    assert statuses(case) == {"jflash": {"right"}, "without": {"right"}}


def test_llama_notices_lost_documents():
    pytest.importorskip("flax")
    from benchmarks.suites import llama

    plain = llama.with_dense_mask(jax.nn.dot_product_attention)
    functions = {
        "jflash": llama.attention_fn,
        "forgetful": lambda *qkv, segment_ids, **options: plain(*qkv, segment_ids=None, **options),
        "plain": plain,
    }
    size = llama.Size(1, 32, 2, 1, 32, batch=2, tokens=96)
    positions, ids = llama.packed(size)
    assert ids.max(1).tolist() == [11, 11]
    assert (positions == 0).sum() == 24
    found = statuses(llama.step_case("packed", size, True, functions))
    assert found == {"jflash": {"right"}, "forgetful": {"wrong"}, "plain": {"unchecked"}}


def test_training_stores_its_losses():
    pytest.importorskip("flax")
    from benchmarks.suites import training

    size = training.Size(1, 1, 16, 32, batch=1, steps=10, learning_rate=1e-2, dtype=jnp.float32)
    functions = {"jflash": jflash.attention, "plain": jax.nn.dot_product_attention}
    outcome = measured(training.training_case(size, functions), timed=True)["jflash", "both"]
    assert outcome["status"] == "right"
    assert len(outcome["figures"]["losses"]) == 10
