"""`python -m benchmarks`, with its processes."""

import shutil

import pytest

from benchmarks import results
from benchmarks.__main__ import main
from benchmarks.case import GIB, Case
from benchmarks.runner import can_start
from benchmarks.suites import SUITES, Suite


@pytest.fixture
def troubled(monkeypatch, tmp_path):
    monkeypatch.setitem(SUITES, "troubled", Suite("tests.benchmarks.troubled_suite", "gpu"))
    monkeypatch.setattr(Suite, "why_not_here", lambda _: None)
    monkeypatch.setenv("MEETING_PLACE", str(tmp_path))
    return ["troubled", "--out", str(tmp_path), "--at-once", "2"]


@pytest.mark.skipif(not shutil.which("ps"), reason="needs ps")
def test_a_run_outlives_its_peers_and_pauses_builds_while_it_times(troubled, tmp_path, capsys):
    assert main(troubled) == 1
    printed = capsys.readouterr().out
    assert "absent is left out, as it needs no-such-distribution" in printed
    assert "jflash failed or was wrong in: wrong\n" in printed
    run = results.load(tmp_path / "troubled.json")
    right, wrong = (
        {name: entry["passes"]["forward"] for name, entry in record["contenders"].items()}
        for record in run["records"]
    )
    # Its timed call returns only once it has seen the other process stopped.
    assert right["jflash"]["status"] == "right"
    assert "seconds" in right["jflash"]
    assert right["crashing"] == {"status": "failed", "reason": "its process ended early"}
    assert wrong["jflash"]["status"] == "wrong"
    assert wrong["eager"]["status"] == "right"
    assert wrong["eager"]["uncaptured"] == "RuntimeError: no capture"
    assert "| wrong | 3 | wrong |" in (tmp_path / "troubled.md").read_text()

    assert main([*troubled, "--resume"]) == 1
    assert results.load(tmp_path / "troubled.json") == run
    with pytest.raises(SystemExit, match=r"Cannot resume .* with rounds 7"):
        main([*troubled, "--resume", "--rounds", "3"])


def test_only_the_named_contenders_run(troubled, tmp_path):
    assert main([*troubled, "--only", "eager"]) == 0
    (record,) = results.load(tmp_path / "troubled.json")["records"]
    assert list(record["contenders"]) == ["eager"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fastest"], "there is no suite fastest"),
        (["--match", "no such case"], "--match names no case"),
        (["--match", "("], "--match"),
        (["--only", "nobody"], "--only names no contender"),
        (["--rounds", "0"], "must be at least 1"),
    ],
)
def test_bad_arguments(arguments, message, troubled, capsys):
    with pytest.raises(SystemExit):
        main([troubled[0], *arguments, *troubled[1:]])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("gibibytes", "fits"),
    [
        ([100], True),
        ([1] * 16, True),
        ([45, 1, 1], True),
        ([1, 45, *[1] * 8], False),
        ([20, 20], True),
        ([21, 20], False),
    ],
)
def test_which_cases_share_a_card_of_80_gibibytes(gibibytes, fits):
    cases = [Case("", "", {}, None, memory=size * GIB) for size in gibibytes]
    assert can_start(cases, 80 * GIB) == fits
