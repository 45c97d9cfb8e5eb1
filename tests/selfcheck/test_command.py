"""`python -m jflash`, run as a user runs it."""

import re
import sys

import pytest

import jflash.__main__


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    """Without the timing, which takes most of the time. `.ci/installs` runs the whole program."""
    monkeypatch.setattr(sys, "argv", ["jflash"])
    monkeypatch.setattr(jflash.__main__, "take_turns", lambda calls, _: dict.fromkeys(calls, 1))


def test_self_check(capsys):
    assert jflash.__main__.main() == 0
    text = capsys.readouterr().out
    assert re.search("implementation: (xla|hopper|triton)", text)
    assert len(re.findall(r"^(jflash|jax\.nn) +[\d.]+ ms +[\d.]+ MiB", text, re.MULTILINE)) == 2


def test_self_check_notices_a_wrong_result(monkeypatch):
    attention = jflash.attention
    monkeypatch.setattr(jflash, "attention", lambda *qkv, is_causal: attention(*qkv))
    assert jflash.__main__.main() == 1
