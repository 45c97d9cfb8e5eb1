"""The names of Pallas, Mosaic GPU and MLIR that the kernels use, and the file that lists them."""

import ast
import importlib
import pathlib
import re

import pytest

from jflash._backends.gpu.score_mod import FROM_LIBRARY
from jflash._backends.mosaic import internals

MODULES = {k: x for k, x in vars(internals).items() if isinstance(x, internals.ListedModule)}
INTERNALS = pathlib.Path(internals.__file__)
FILES = [x for name in ("hopper", "mosaic") for x in (INTERNALS.parents[1] / name).rglob("*.py")]


def dotted_names(path):
    """All that a file imports, and each `a.b` in its code."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield f"{node.value.id}.{node.attr}"


@pytest.mark.needs("mosaic")
@pytest.mark.parametrize(
    ("path", "name"), [(module.path, name) for module in MODULES.values() for name in module.names]
)
def test_a_listed_name_exists(path, name):
    found = importlib.import_module(path)
    for part in name.split("."):
        assert hasattr(found, part), f"this JAX has no {path}.{name}"
        found = getattr(found, part)


def test_the_listed_names_are_those_in_use():
    used = {name for path in FILES for name in dotted_names(path) if name.split(".")[0] in MODULES}
    # `ptx.function` looks these up by name.
    used |= {f"math_dialect.{'powf' if name == 'pow' else name}" for name in FROM_LIBRARY}
    listed = {f"{k}.{name.split('.')[0]}" for k, module in MODULES.items() for name in module.names}
    assert used == listed


def test_an_unlisted_name_is_refused():
    with pytest.raises(AttributeError, match=r"mosaic_gpu\.wgmma is not listed"):
        _ = internals.plgpu.wgmma


def test_no_other_file_names_an_unstable_module():
    unstable = re.compile(r"(jaxlib|jax\.(experimental|extend|interpreters|core))\b")
    found = [(path, name) for path in FILES for name in dotted_names(path) if unstable.match(name)]
    assert {path for path, _ in found} == {INTERNALS}, found
