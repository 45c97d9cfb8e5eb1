"""`python -m jflash`, the demo and the benchmark, run as a user runs them."""

import re
import sys

import jax
import pytest

import jflash.__main__
from benchmarks import contenders, harness, report, shapes


@pytest.fixture
def command(monkeypatch, capsys):
    def run(main, *arguments):
        monkeypatch.setattr(sys, "argv", ["program", *map(str, arguments)])
        return main(), capsys.readouterr().out

    return run


@pytest.fixture
def demo():
    pytest.importorskip("flax")
    from examples import language_model

    return language_model.main


def test_self_check(command):
    status, text = command(jflash.__main__.main)
    assert status == 0
    assert re.search("implementation: (xla|hopper|triton)", text)
    assert len(re.findall(r"^(jflash|jax\.nn) +[\d.]+ ms +[\d.]+ MiB", text, re.MULTILINE)) == 2


def test_self_check_notices_a_wrong_result(command, monkeypatch):
    attention = jflash.attention
    monkeypatch.setattr(jflash, "attention", lambda *qkv, is_causal: attention(*qkv))
    monkeypatch.setattr(jflash.__main__, "take_turns", lambda calls, _: dict.fromkeys(calls, 1))
    assert command(jflash.__main__.main)[0] == 1


@pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")
def test_demo_learns_a_named_text(demo, command, tmp_path):
    (path := tmp_path / "a text.txt").write_text("Every query sees the keys before it. " * 20)
    _, text = command(demo, "--text", path, "--size", "small", "--steps", 60)
    first, last = map(float, re.search(r"from ([\d.]+) to ([\d.]+) nats", text).groups())
    assert last < first / 10
    assert "the keys before it. Every query" in text


@pytest.mark.parametrize("content", [None, "too short"])
def test_demo_refuses_a_bad_text(content, demo, command, tmp_path, capsys):
    if content:
        (tmp_path / "text").write_text(content)
    with pytest.raises(SystemExit):
        command(demo, "--text", tmp_path / "text")
    assert "error: --text" in capsys.readouterr().err


def test_benchmark_checks_and_times_each_contender():
    names = contenders.installed(jax.default_backend())[:2]
    cell = shapes.Cell.of("small", B=1, T=256, N=2, H=64, causal=True)
    (record,) = harness.measure([(cell, names)], rounds=1, at_once=1)
    assert len(names) == 2
    assert all(report.rate(record, name, which) for name in names for which in harness.PASSES)


@pytest.mark.parametrize(
    "cell",
    [
        shapes.Cell.of("padded", B=2, T=96, N=2, H=32, tokens=[96, 50]),
        shapes.Cell.of("cross", B=1, T=96, S=7, N=2, H=32, Hv=16),
        shapes.Cell.of("decoding", B=2, T=4, S=96, N=4, K=2, H=32, tokens=[9, 70], layers=2),
    ],
    ids=lambda cell: cell.name,
)
def test_benchmark_tells_right_from_wrong_on_model_shapes(cell):
    inputs = harness.random_inputs(cell)
    exact, prepared = cell.exact(inputs), cell.prepare("jflash", inputs)
    assert max(harness.errors_of(prepared, exact, cell.K).values()) < 0.01
    other = cell.prepare("jflash", [inputs[0], inputs[1][:, ::-1], *inputs[2:]])
    assert min(harness.errors_of(other, exact, cell.K).values()) > 0.1


def a_run(records):
    card = {"device": "card", "platform": "gpu", "versions": "jax"}
    return card | {"limits": {"matmul": 5e14, "copy": 4e12}, "records": records}


def test_report_counts_the_bytes_of_a_cache_without_its_padding(tmp_path):
    cell = shapes.decoding()[-2]
    assert cell.cache_bytes == (15_000 + 2**17) * 4096
    times = {
        name: {"forward": {"seconds": 8 * x, "on_device": 8e-5, "correct": True}}
        for name, x in (("jflash", 1e-4), ("cuDNN", 2e-4))
    }
    run = a_run([{"cell": cell._asdict(), "contenders": times, "alone": cell.cache_bytes / 3e12}])
    assert re.search(r"\| 100.0 \| 200.0 \| 2.00 \| 1.00 \| [\d.]+ \| 75% \|", report.markdown(run))
    pytest.importorskip("matplotlib")
    report.chart(run, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


def test_report_counts_only_right_results(tmp_path):
    def record(T, **seconds):
        def entry(time):
            if time is None:
                return {"failure": "ValueError: no such kernel"}
            return {which: {"seconds": abs(time), "correct": time > 0} for which in harness.PASSES}

        cell = shapes.Cell.of(f"{T} tokens", 1, T, 1024, 64)
        return {"cell": cell._asdict(), "contenders": {n: entry(t) for n, t in seconds.items()}}

    records = [
        record(1024, jflash=0.001, cuDNN=0.008, tokamax=-0.0001),
        record(4096, jflash=0.02, cuDNN=None, tokamax=0.01),
    ]
    table = report.markdown(run := a_run(records))
    assert "| the fastest in each cell | 2.00x (0.50x) | 2.00x (0.50x) |" in table
    assert "| 1024 tokens | 275 | 34 | wrong | 8.00 | 55% |" in table
    assert "- cuDNN: ValueError: no such kernel" in table
    pytest.importorskip("matplotlib")
    report.chart(run, tmp_path / "chart.png")
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")
def test_llama_benchmark_checks_before_it_times(capsys):
    pytest.importorskip("flax")
    from benchmarks import llama

    def forgets_documents(*qkv, segment_ids, **options):
        return llama.by_jax(*qkv, segment_ids=None, **options)

    size = llama.Size(1, 32, 2, 1, 32, batch=2, tokens=96)
    positions, ids = llama.packed(size)
    assert ids.max(1).tolist() == [11, 11]
    assert (positions == 0).sum() == 24
    with pytest.raises(SystemExit, match=r"packed: .* disagree"):
        llama.compare(size, {"jflash": llama.attention_fn, "peer": forgets_documents}, rounds=1)
    assert re.search(r"causal: jflash [\d.]+ ms, peer [\d.]+ ms a step", capsys.readouterr().out)
