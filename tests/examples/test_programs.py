"""`python -m jflash` and the demo, run as a user runs them."""

import re
import sys

import pytest

import jflash.__main__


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
