"""Bias, soft cap, ALiBi and sinks, on every back end."""

import pytest

from tests.oracle import check, draw
from tests.term_cases import TERM_CASES


@pytest.mark.parametrize("name", TERM_CASES)
def test_case(name, implementation, dtype):
    shape, options = TERM_CASES[name]
    check(draw(dtype, **shape), implementation, **options)
