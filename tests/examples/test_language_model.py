"""The demo, run as a user runs it."""

import re

import pytest

from examples import language_model


@pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")
def test_demo_learns_a_named_text(command, tmp_path):
    (path := tmp_path / "a text.txt").write_text("Every query sees the keys before it. " * 20)
    text = command(language_model, "--text", path, "--size", "small", "--steps", 60)
    first, last = map(float, re.search(r"from ([\d.]+) to ([\d.]+) nats", text).groups())
    assert last < first / 10
    assert "the keys before it. Every query" in text


@pytest.mark.parametrize("content", [None, "too short"])
def test_demo_refuses_a_bad_text(content, refusal, tmp_path):
    if content:
        (tmp_path / "text").write_text(content)
    assert refusal(language_model, "--text", tmp_path / "text").startswith("--text")
