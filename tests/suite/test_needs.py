"""What happens to the tests that a machine cannot run."""

import pytest

from tests.support import machine

TESTS = """
import pytest

@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.needs(x)) for x in ("xla", "hopper", "triton")]
)
def test_a_back_end(name):
    assert name == "xla"

@pytest.mark.needs("mosaic")
def test_a_tool():
    assert False, "It must not run."
"""


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs those tests as on a machine without a GPU or the GPU tools."""
    missing = {"xla": None, "mosaic": "tools"}
    monkeypatch.setattr(machine, "lacks", lambda need: missing.get(need, "a GPU"))
    monkeypatch.delenv("JFLASH_REQUIRE_GPU_TOOLS", raising=False)
    pytester.makeini("[pytest]\nmarkers = needs")
    pytester.makepyfile(TESTS)
    return lambda *options: pytester.runpytest_inprocess("-p", "tests.support.needs", *options)


def test_they_are_counted_in_one_line_and_not_skipped(run):
    result = run()
    result.assert_outcomes(passed=1, deselected=3)
    assert "Left out on this machine: 2 need a GPU; 1 need tools." in result.outlines


def test_a_missing_tool_fails_where_tools_are_required(run, monkeypatch):
    monkeypatch.setenv("JFLASH_REQUIRE_GPU_TOOLS", "1")
    run().assert_outcomes(passed=1, errors=1, deselected=2)


def test_a_missing_gpu_fails_where_one_is_required(run):
    result = run("--require-gpu")
    assert result.ret == pytest.ExitCode.USAGE_ERROR
    assert "JAX finds no GPU" in result.stderr.str()


def test_a_misspelt_need_is_refused():
    with pytest.raises(ValueError, match="No test can need 'gpus'"):
        machine.lacks("gpus")
