"""Fixtures that run the example programs."""

import sys

import pytest


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs an example's `main` with these arguments, and gives what it printed."""

    def run(program, *arguments):
        monkeypatch.setattr(sys, "argv", ["program", *map(str, arguments)])
        program.main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def refusal(command, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit):
            command(*arguments)
        return capsys.readouterr().err.partition("error: ")[2]

    return run
