"""Each kind of mask owns its rules, so a new one touches no other folder than `_schedule`."""

import ast
import pathlib

import pytest

import jflash
from jflash import _masks
from jflash._masks.rules import Rules

PACKAGE = pathlib.Path(jflash.__file__).parent
KINDS = [name for name in jflash.masks.__all__ if name != "plot"]
REQUIRED = ["check", "axes", "sees", "reads_position", "at_step", "in_chunks"]


@pytest.mark.parametrize("name", KINDS)
def test_a_kind_answers_the_questions_that_have_no_default(name):
    kind = getattr(jflash.masks, name)
    assert [x for x in REQUIRED if getattr(kind, x) is getattr(Rules, x)] == []


def matched_classes(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.MatchClass):
            yield ast.unparse(node.cls)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) == "isinstance":
            yield from ast.unparse(node.args[1]).split(" | ")


def test_only_the_schedule_tells_kinds_apart():
    kinds = {name for name in _masks.__all__ if name[0].isupper()} - {"Mask"}
    folders = {
        path.relative_to(PACKAGE).parts[0]
        for path in PACKAGE.rglob("*.py")
        if any(name.split(".")[-1] in kinds for name in matched_classes(path))
    }
    assert folders == {"_masks", "_schedule"}
