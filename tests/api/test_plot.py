"""`masks.plot`."""

import numpy as np
import pytest

from jflash.masks import Blocks, Causal, Segments, Window, plot
from tests.support import with_reference
from tests.support.with_reference import runs

IDS = np.zeros((2, 8), np.int32)


@pytest.fixture
def axes():
    return pytest.importorskip("matplotlib.figure").Figure().subplots()


def test_plot(axes):
    ids, layout = runs((0, 384), (0, 100, 1, 284)), np.ones((2, 3, 3), bool)
    layout[1, 2, 0] = False
    paired = (
        with_reference.causal() & with_reference.segments(ids) & with_reference.blocks(layout, 128)
    )
    assert plot(paired.mask, batch=1, head=1, ax=axes) is axes
    pixels = axes.images[0].get_array()
    row, key = np.ogrid[:384, :384]
    np.testing.assert_array_equal(pixels >= 2, paired(1, 1, row, row, key))
    np.testing.assert_array_equal(pixels[::128, 127::128], [[1, 0, 0], [2, 1, 0], [0, 3, 1]])
    assert [x.get_text() for x in axes.get_legend().texts] == ["1 full", "4 masked", "4 skipped"]


def test_plot_keeps_a_square_layout_square(axes):
    assert plot(Blocks(np.eye(3, dtype=bool), 4), 10, ax=axes).images[0].get_array().shape == (
        10,
        10,
    )


def test_plot_samples_a_long_mask(axes):
    plot(Window(2**17, 0), 2**20, tile=(64, 128), ax=axes)
    assert (axes.images[0].get_array() >= 2).mean() == pytest.approx(1 / 8 - 1 / 128, rel=0.02)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"mask": Causal()}, "query_length"),
        ({"query_length": 9}, "mask"),
        ({"batch": 2}, "batch"),
        ({"head": -1}, "head"),
        ({"tile": 0}, "tile"),
    ],
)
def test_plot_refuses(options, name, axes):
    with pytest.raises(ValueError, match=name):
        plot(**{"mask": Segments(IDS), "ax": axes} | options)
