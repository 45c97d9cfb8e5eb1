"""The launch plans that only large cases reach, for `make memcheck` to watch."""

import numpy as np
import pytest

from tests.support import oracle
from tests.support.embedded.variants import VARIANTS

pytestmark = pytest.mark.needs("hopper")

#: It takes the ragged cases from their own tests.
LARGE = {x.case: x for x in VARIANTS if x.implementation == "hopper" and "ragged" not in x.case}


@pytest.mark.parametrize("name", LARGE)
def test_a_plan_stays_in_bounds(name):
    inputs, options = LARGE[name].iterations()[0]
    out, _, *gradients = oracle.run(inputs, implementation="hopper", **options)
    assert all(np.isfinite(np.asarray(x, np.float32)).all() for x in (out, *gradients))
