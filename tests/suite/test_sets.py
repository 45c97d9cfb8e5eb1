"""The named sets in tests/sets, and how their lines are read."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import selection
from tests.support.embedded.variants import DERIVATIVE_VARIANTS, VARIANTS

pytestmark = pytest.mark.xdist_group("sets")


@pytest.fixture(scope="module")
def every_test():
    """The ids of all tests, each with whether this machine can run it without a GPU."""
    command = sys.executable, "-m", "tests.support.listing"
    on_a_cpu = os.environ | {"JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output(command, cwd=selection.ROOT, env=on_a_cpu, text=True)
    return json.loads(output.splitlines()[-1])


def functions_of(tests):
    return {test.partition("[")[0] for test in tests}


def members(name, tests):
    return [test for test in tests if selection.is_member(test, selection.rules(name))]


@pytest.mark.parametrize(
    ("test", "is_member"),
    [
        ("a.py::test_new", True),
        ("a.py::test_grid[x-1]", True),
        ("a.py::test_grid[x-1]@a group", True),
        ("a.py::test_grid[y-22]", True),
        ("a.py::test_grid[x-2]", False),
        ("a.py::test_grid_of_others[x-2]", True),
        ("a.py::test_slow", False),
        ("b.py::test_new", False),
    ],
)
def test_the_syntax(test, is_member):
    text = "# All of it.\na.py\n- a.py::test_slow\n- a.py::test_grid except *-{1,\n  2{1,2}}\n"
    assert selection.is_member(test, selection.parse(text)) == is_member


@pytest.mark.parametrize("name", sorted(selection.SETS))
def test_every_line_names_a_test(name, every_test):
    globs = (x for rule in selection.rules(name) for x in rule.tests + rule.exceptions)
    assert [x for x in globs if not any(selection.matches([x], test) for test in every_test)] == []


def test_the_core_set_has_new_tests_and_all_planted_faults(every_test):
    tests = [x for x in every_test if selection.matches(["tests/suite/*oracle.py"], x)]
    tests += ["tests/new/test_new.py::test_new", "tests/api/test_attention.py::test_case[xla-new]"]
    assert members("core", tests) == tests
    assert len(tests) > 2


def test_ci_runs_a_case_of_every_test(every_test):
    """Of those that run without a GPU. Only repeats may be left to `make test-all`."""
    tests = [test for test, can_run in every_test.items() if can_run]
    in_ci = {test for name in selection.SETS.keys() - {"gpu"} for test in members(name, tests)}
    assert len(every_test) > len(tests) > len(in_ci) > 0
    assert functions_of(tests) - functions_of(in_ci) == set()


def test_the_gpu_set_runs_every_variant(every_test):
    """test_variants.py shows that these reach every kernel, plan and tuning."""
    prefix = "tests/backends/embedded/test_results.py::"
    found = [x.removeprefix(prefix) for x in members("gpu", every_test)]
    for variant in VARIANTS:
        for program, mode in variant.surroundings:
            assert f"test_attention[{variant.name}-{program}-{mode}]" in found
    assert {f"test_derivatives[{x.name}]" for x in DERIVATIVE_VARIANTS} <= set(found)
    assert [x for x in found if x.startswith("test_sparse_operations[triton-blocks_64_by_32")]
    assert {x.implementation for x in VARIANTS} == {"hopper", "triton", "xla"}
