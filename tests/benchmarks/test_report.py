"""Tables and charts say what the runs hold, and the manual says what the stored runs hold."""

import re
import shutil

import pytest

from benchmarks import machine, publish, results
from benchmarks.report import headline, sections
from benchmarks.suites import SUITES


def outcome(seconds):
    """A negative time is that of a wrong result."""
    if seconds is None:
        return {"status": "failed", "reason": "ValueError: no such kernel"}
    return {"status": "right" if seconds > 0 else "wrong", "seconds": abs(seconds)}


def record(name, **seconds):
    contenders = {
        each: {"role": "jflash" if each == "jflash" else "peer", "passes": {"forward": outcome(x)}}
        for each, x in seconds.items()
    }
    described = {"name": name, "group": "", "shape": "", "options": ""}
    return described | {"flop": {"forward": 4e11}, "bytes": 0, "contenders": contenders}


def run_of(suite, records):
    machine = {"hardware": "a card", "versions": {"jax": "0.1"}, "rounds": 3}
    return {"suite": suite, **machine, "cases": len(records), "records": records}


def invented(suite):
    """A run of a real suite, in which every call took a millisecond and 0.5 ms on the device."""
    figures = {"temporary_bytes": 2**20, "losses": [3.0, 2.0]}
    each = outcome(1e-3) | {"device_seconds": 5e-4, "figures": figures}
    records = [
        {field: getattr(case, field) for field in ("name", "group", "shape", "options", "bytes")}
        | {"flop": case.flop}
        | {
            "contenders": {
                name: {"role": contender.role, "passes": dict.fromkeys(case.passes, each)}
                for name, contender in case.contenders.items()
            }
        }
        for case in SUITES[suite].cases()
    ]
    return run_of(suite, records)


DENSE = run_of(
    "dense",
    [
        record("short", jflash=0.001, cuDNN=0.008, tokamax=-0.0001),
        record("long", jflash=0.02, cuDNN=None, tokamax=0.01),
    ],
)


def test_only_right_results_count():
    text = sections.of_run(DENSE)
    assert "| The fastest peer of each case | 2.00x (0.50x) |" in text
    assert "| cuDNN | 8.00x, 1 of 2 cases |" in text
    assert "| short | 400 | 50.0 | wrong | 8.00 | - |" in text
    assert "- cuDNN failed with `ValueError: no such kernel`. Cases: long." in text
    assert "| The fastest of cuDNN and tokamax | 2.00x (0.50x) | - |" in headline.of_runs(
        [DENSE], ""
    )


def test_decoding_is_held_against_the_copy_by_device_time():
    run = invented("decoding")
    cache = (15 * 1000 + 2**17) * 8 * 256 * 2
    row = f"one long | {cache / 1e6:.0f} | 1.00 | 500 | {cache / 2**32:.0%} |"
    assert row in sections.of_run(run)


def test_ratios_end_with_their_mean_and_the_worst():
    def prefill(name, paged):
        return record(name, jflash=paged, unpaged=0.001)

    cases = [prefill("slow", 0.004), prefill("even", 0.001), prefill("wrong", -0.1)]
    text = sections.of_run(run_of("prefill", cases))
    assert (
        "| wrong | - | - | - |\n| **Geometric mean** | 2.00 | - | - |\n| **Worst** | 4.00 |" in text
    )


def test_only_large_paged_caches_are_held_against_the_copy():
    shares = sections.of_run(invented("paged")).split("from 256 MB on:")[1].split("Time over")[0]
    assert "| 64 x 8k, page 16 | 25% | 50% | 25% |" in shares
    assert "| 4 x 8k" not in shares


def test_a_latent_is_held_against_the_copy_and_triton_against_xla():
    run = invented("mla")
    run["records"][0]["contenders"]["XLA"]["passes"]["forward"] = outcome(4e-3)
    text = sections.of_run(run)
    row = "| 1 x 128, 128 x 4k, page 64 |"
    assert f"{row} 146 | 146 | 36.5 | 146 |" in text
    assert f"{row} 7% | 7% | 2% | 7% |" in text
    assert f"{row} 4.00 |" in text


def test_a_jvp_is_held_against_the_forward_pass_and_the_peers_fastest_setting():
    run = invented("tangents")
    contenders = run["records"][0]["contenders"]
    contenders["jflash"]["passes"] = {"jvp": outcome(4e-3), "meanflow": outcome(2e-3)}
    contenders["jvp-flash-attention"]["passes"]["jvp"] = outcome(12e-3)
    text = sections.of_run(run)
    assert "| 64, 1k | 4.00 | 2.00 |" in text
    assert "| 64, 1k | 3.00 | 0.25 |" in text


def test_both_orders_of_a_product_are_held_against_the_gradient_and_the_peer():
    run = invented("hvp")
    for name, seconds in {"jflash": 4e-3, "forward over reverse": 5e-3, "flash-hog": 1e-2}.items():
        run["records"][0]["contenders"][name]["passes"]["hvp"] = outcome(seconds)
    text = sections.of_run(run)
    assert "| 64, 1k | 4.00 | 5.00 |" in text
    assert "| 64, 1k | 2.50 | 2.00 |" in text


@pytest.mark.parametrize("suite", SUITES)
def test_every_case_has_a_row(suite):
    if lacking := machine.missing(SUITES[suite].packages):
        pytest.skip(f"needs {lacking}")
    run = invented(suite)
    text = sections.of_run(run)
    names = [each["name"] for each in run["records"] if each["group"] != "card"]
    assert [name for name in names if f"| {name} |" not in text] == []


def test_publishing(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    (tmp_path / "docs").mkdir()
    page = tmp_path / "docs/performance.md"
    shutil.copy(publish.ROOT / "docs/performance.md", page)
    readme = tmp_path / "README.md"
    readme.write_text("Before\n<!-- results: headline -->\nStale\n<!-- /results -->\nAfter\n")
    new = tmp_path / "dense.json"
    results.save(DENSE | {"cases": 3}, new)
    with pytest.raises(SystemExit):
        publish.main([str(new)], tmp_path)
    assert "has 2 of its 3 cases" in capsys.readouterr().err

    publish.main([str(new), "--partial"], tmp_path)
    assert results.load_all(tmp_path / "docs/results") == [DENSE | {"cases": 3}]
    assert "Only 2 of the suite's 3 cases ran." in page.read_text()
    assert (tmp_path / "docs/dense.png").read_bytes().startswith(b"\x89PNG")
    link = r"\(docs/performance.md#dense-attention\)"
    assert re.fullmatch(f"Before\n.*{link}.*\nAfter\n", readme.read_text(), re.DOTALL)
    assert "Stale" not in readme.read_text()


@pytest.mark.parametrize("page", publish.PAGES)
def test_the_manual_shows_the_stored_runs(page):
    text = (publish.ROOT / page).read_text()
    runs = results.load_all(publish.ROOT / publish.RESULTS)
    wanted = publish.rewritten(text, runs, publish.PAGES[page])
    assert text == wanted, "run python -m benchmarks.publish"


def test_the_page_has_a_region_for_every_suite():
    text = (publish.ROOT / "docs/performance.md").read_text()
    assert re.findall(r"<!-- results: (\S+) -->", text) == ["headline", *SUITES]
