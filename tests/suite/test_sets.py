"""The named sets in tests/sets."""

import functools
import os
import re
import subprocess
import sys

import pytest

from tests.support import selection
from tests.support.embedded.variants import VARIANTS

pytestmark = pytest.mark.xdist_group("sets")


def run_pytest(*arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JFLASH_THIN": ""}
    command = sys.executable, "-m", "pytest", "--quiet", *arguments
    return subprocess.run(
        command, cwd=selection.ROOT, env=environment, capture_output=True, text=True
    )


@functools.cache
def collected(name):
    process = run_pytest("--collect-only", "--set", name)
    assert process.returncode == 0, process.stdout
    return [line for line in process.stdout.splitlines() if "::" in line]


@pytest.mark.parametrize("name", sorted(selection.SETS))
def test_every_line_names_a_test(name):
    def is_stale(line):
        return not any(re.match(selection.pattern(line), test) for test in collected(name))

    assert list(filter(is_stale, selection.lines(name))) == []


def test_the_core_runs_every_variant():
    """test_variants.py shows that these reach every kernel, plan and tuning."""
    core = [x.removeprefix("tests/backends/embedded/test_results.py::") for x in collected("core")]
    for variant in VARIANTS:
        for program, mode in variant.surroundings:
            assert f"test_attention[{variant.name}-{program}-{mode}]" in core
    assert [x for x in core if x.startswith("test_sparse_operations[triton-blocks_64_by_32")]
    assert {x.implementation for x in VARIANTS} == {"hopper", "triton", "xla"}


def test_the_core_fails_without_a_gpu():
    process = run_pytest("--set", "core", "--require-gpu", "--numprocesses", "2")
    assert process.returncode == pytest.ExitCode.USAGE_ERROR
    assert "JAX finds no GPU" in process.stderr
