"""Each kind of mask owns its rules, so a new one touches no other folder than `_schedule`."""

import ast
import dataclasses
import pathlib

import jax.numpy as jnp
import numpy as np
import pytest

import jflash
from jflash import _masks
from jflash._masks.rules import Rules
from jflash._ring.chunks import Chunk
from jflash.masks import Blocks, FromFunction, Segments
from jflash.nn._cache import _Step
from jflash.sparse import BSR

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


class FromOne(Segments):
    def __init__(self, ids):
        super().__init__(ids - 1)


class Diagonal(Blocks):
    def __init__(self, count, size):
        super().__init__(np.eye(count, dtype=bool), size)


def test_cutting_a_users_subclass_does_not_run_its_constructor():
    ids = np.array([1, 1, 2, 2])
    step = _Step(jnp.array([2]), S=4)
    chunks = Chunk(2, 2, 2), Chunk(0, 0, 2)
    assert [x.tolist() for x in FromOne(ids).at_step(step).sides()] == [[1], [0, 0, 1, 1]]
    assert [x.tolist() for x in FromOne(ids).in_chunks(*chunks).sides()] == [[1, 1], [0, 0]]
    assert FromOne(ids).with_keys(ids).ids.tolist() == [0, 0, 1, 1]
    assert Diagonal(2, 2).at_step(step).layout.ravel().tolist() == [False, True]
    assert Diagonal(2, 2).in_chunks(*chunks).layout.tolist() == [[False]]


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [(Blocks, ([1], 2)), (FromFunction, (len,)), (BSR, (np.ones((1, 2, 2)), [5], [0, 1], (2, 2)))],
)
def test_a_dataclass_that_inherits_keeps_the_checks(kind, arguments):
    subclass = dataclasses.dataclass(frozen=True)(type("Own", (kind,), {}))
    with pytest.raises((TypeError, ValueError), match=kind.__name__):
        subclass(*arguments)
