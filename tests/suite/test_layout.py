"""Shared code lives in tests/support, so that a test file can be moved or deleted by itself."""

import ast
import pathlib

import pytest

TESTS = pathlib.Path(__file__).parents[1]


def imported_tests(source):
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names += [f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names]
    return [name for name in names if ".test_" in name]


def test_no_file_imports_a_test_file():
    found = {path: imported_tests(path.read_text()) for path in TESTS.rglob("*.py")}
    assert pathlib.Path(__file__) in found
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source", ["import tests.test_a", "from tests import test_a", "from tests.test_a import b"]
)
def test_each_form_of_import_is_found(source):
    assert len(imported_tests(source)) == 1
