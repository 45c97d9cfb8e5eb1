"""The suites of masks by index, of relative biases and of additive masks, at tiny sizes."""

import dataclasses

import numpy as np
import pytest

from benchmarks import ours, reference_selected
from benchmarks.attention import Attention, Grid, Shape
from benchmarks.selection import Selection
from benchmarks.suites import additive, mla, neighborhood, relative, selected, single_keys
from tests.benchmarks.in_process import statuses

pytestmark = pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")

SHAPE = Shape.of(B=1, T=64, N=4, K=2, H=16, dtype="float32")


def in_its_last_pass(case, *names, **others):
    contenders = {**case.contenders, **others}
    case = dataclasses.replace(case, passes=case.passes[-1:], contenders=contenders)
    return statuses(case, *names, *others)


@pytest.mark.parametrize(("height", "width", "T"), [(1, 4, 64), (4, 4, 64), (1, 1, 16)])
def test_a_selection_has_its_own_block_and_distinct_earlier_ones(height, width, T):
    selection = Selection(5, height, width)
    indices = selection.indices(2, 3, T, 64)
    assert indices.shape == (2, 3, T // height, 5)
    positions = np.arange(64 - T, 64)
    own = positions // width
    indices = indices.repeat(height, axis=2)
    assert (indices.max(-1) == own).all()
    times = (indices[..., None] == np.arange(64) // width).sum(-2)
    assert times.max() == 1
    assert ((indices >= 0).sum(-1) == np.minimum(own + 1, 5)).all()
    scores = (times * (np.arange(64) <= positions[:, None])).sum((2, 3))
    assert (scores == selection.scores(T, 64)).all()


def test_the_last_queries_of_a_selection_tell_right_from_wrong(monkeypatch):
    monkeypatch.setattr(reference_selected, "_LONGEST", 32)
    monkeypatch.setattr(reference_selected, "_STRIP", 16)
    selection = Selection(3, 8, 8)
    case = selected.selected_case("tiny", SHAPE, selection)
    attention = Attention(SHAPE, causal=True, selection=selection)
    as_layout = ours.contender(attention.with_layout(), role="variant")
    fewer = ours.contender(
        attention.but(selection=Selection(2, 8, 8)).with_layout(), role="variant"
    )
    found = in_its_last_pass(case, "jflash", as_layout=as_layout, fewer=fewer)
    assert found == {"jflash": {"right"}, "as_layout": {"right"}, "fewer": {"wrong"}}


def test_single_keys_of_a_latent():
    shape = Shape.of(B=1, T=8, S=64, N=4, K=1, H=48, Hv=32, dtype="float32")
    assert in_its_last_pass(single_keys.training_case(shape, 16)) == {"jflash": {"right"}}


def test_decoding_from_single_keys():
    dense = dataclasses.replace(mla.latent(1, 4, B=2, S=64, page=16), layers=2)
    case = single_keys.decoding_case(dense, 16)
    checked = case.contenders["all keys"]._replace(role="variant")
    found = in_its_last_pass(case, "jflash", checked=checked)
    assert found == {"jflash": {"right"}, "checked": {"wrong"}}


def test_a_window_shifts_inward_at_the_edges():
    seen = Grid((3, 5), (2, 3)).sees(0, 0, *np.ogrid[:15, :15])
    assert (seen.sum(1) == 6).all()
    assert np.flatnonzero(seen[0]).tolist() == [0, 1, 2, 5, 6, 7]
    assert np.flatnonzero(seen[7]).tolist() == [1, 2, 3, 6, 7, 8]
    assert np.flatnonzero(seen[14]).tolist() == [7, 8, 9, 12, 13, 14]


@pytest.mark.parametrize("make", [neighborhood.neighborhood_case, neighborhood.function_case])
def test_neighborhood(make):
    attention = Attention(SHAPE, grid=Grid((2, 4, 8), (2, 2, 3)))
    assert in_its_last_pass(make("tiny", attention), "jflash") == {"jflash": {"right"}}


def test_the_gradient_of_t5s_table_is_checked():
    case = relative.t5_case("tiny", SHAPE, "xla", is_learned=True)
    assert case.reference()()[-1].values.shape == (2, 32)
    assert in_its_last_pass(case, "jflash") == {"jflash": {"right"}}


def test_an_additive_mask():
    case = additive.additive_case("tiny", additive.packed(SHAPE), "float32", -3e38)
    assert in_its_last_pass(case, "jflash") == {"jflash": {"right"}}
