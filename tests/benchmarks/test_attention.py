"""The reference, jflash and the peers that run anywhere agree on what each option means."""

import dataclasses

import numpy as np
import pytest

from benchmarks import ours, reference
from benchmarks.attention import Attention, Layout, Shape
from benchmarks.case import Unsupported
from benchmarks.suites.common import attention_case
from tests.benchmarks.in_process import statuses

pytestmark = pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")

SHAPE = Shape.of(B=2, T=32, N=4, K=2, H=16, dtype="float32")
LENGTHS = np.array([32, 20], np.int32)
IDS = np.array([[0] * 9 + [1] * 20 + [-1] * 3, [0] * 20 + [1] * 7 + [-1] * 5], np.int32)
PER_HEAD = np.array([0.1, 0.2, 0.4, 0.8], np.float32)
RANDOM = np.random.default_rng(0)

ATTENTIONS = {
    "documents and terms": Attention(
        SHAPE, causal=True, documents=IDS, soft_cap=2, slopes=PER_HEAD, sinks=PER_HEAD, layers=2
    ),
    "window, layout and lengths": Attention(
        SHAPE,
        window=(9, 5),
        global_tokens=2,
        layout=Layout(RANDOM.random((4, 4, 4)) < 0.7, 8),
        lengths=LENGTHS,
    ),
    "scanned": Attention(SHAPE, documents=IDS, layers=2, is_scanned=True),
    "bias": Attention(SHAPE._replace(S=24), key_mask=RANDOM.random((2, 24)) < 0.7, bias=True),
    "decoding": Attention(SHAPE._replace(T=3), cache_lengths=LENGTHS, layers=2),
}


def in_its_last_pass(attention, *peers, **others):
    case = attention_case("tiny", attention, peers, others)
    return statuses(dataclasses.replace(case, passes=case.passes[-1:]))


@pytest.mark.parametrize("name", ATTENTIONS)
def test_options(name):
    is_served = name in ("bias", "decoding")
    assert in_its_last_pass(ATTENTIONS[name], "jax.nn") == {
        "jflash": {"right"},
        "jax.nn": {"right" if is_served else "unsupported"},
    }


def test_the_backward_pass_alone():
    case = attention_case("tiny", Attention(SHAPE, causal=True), ["jax.nn"], passes=("backward",))
    assert statuses(case) == {"jflash": {"right"}, "jax.nn": {"right"}}


def test_the_last_tokens_of_a_long_row_tell_right_from_wrong(monkeypatch):
    monkeypatch.setattr(reference, "_LONGEST", 16)
    monkeypatch.setattr(reference, "_STRIP", 8)
    attention = Attention(SHAPE, causal=True)
    other = ours.contender(attention.but(window=(20, 0)), role="variant")
    assert in_its_last_pass(attention, other=other) == {"jflash": {"right"}, "other": {"wrong"}}


def test_torchs_fused_kernel():
    torch = pytest.importorskip("torch")
    if torch.cuda.is_available():
        pytest.skip("it is the peer on a CPU")
    case = attention_case("tiny", Attention(SHAPE, causal=True), ["torch"])
    assert statuses(case, "torch") == {"torch": {"right"}}


def test_flex_attentions_block_mask_is_the_one_that_torch_makes():
    flex = pytest.importorskip("torch.nn.attention.flex_attention")
    from benchmarks.peers import flex_attention

    ids = np.arange(1024, dtype=np.int32).reshape(2, 512) // 300
    found = flex_attention.block_mask(Attention(Shape.of(2, 512, 2, 16), True, documents=ids))
    device = found.kv_indices.device
    wanted = flex.create_block_mask(found.mask_mod, 2, None, 512, 512, device)
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_q_indices"):
        assert getattr(found, name).tolist() == getattr(wanted, name).tolist()


def test_document_offsets():
    assert Attention(SHAPE, documents=IDS).document_offsets().tolist() == [0, 9, 29, 32, 52, 59]
    with pytest.raises(Unsupported, match="contiguous"):
        Attention(SHAPE, documents=np.arange(64).reshape(2, 32) % 2).document_offsets()


def test_work_leaves_out_the_padding():
    product = 2 * SHAPE.N * SHAPE.H
    assert Attention(SHAPE, causal=True).flop("forward") == 2 * product * 2 * 32**2 / 2
    assert Attention(SHAPE, lengths=LENGTHS).flop("both") == 7 * product * (32**2 + 20**2)
    assert ATTENTIONS["decoding"].flop("forward") == 2 * product * 3 * 52
    assert ATTENTIONS["decoding"].cache_bytes == 52 * 2 * 2 * 16 * 4
