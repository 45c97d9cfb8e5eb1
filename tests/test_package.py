"""The package's layout: what importing it loads, and which way its imports point."""

import ast
import collections
import functools
import graphlib
import pathlib
import re
import subprocess
import sys

import pytest

import jflash
from jflash._dispatch.choose import BACKENDS

ROOT = pathlib.Path(__file__).parents[1]
PACKAGE = ROOT / "jflash"
#: The parts of each folder, lowest first. A part may import only those in earlier strings. Within
#: any other folder, imports need only be free of cycles.
LEVELS = {
    "jflash": [
        "_static _sizes _selfcheck",
        "_jax",
        "_functions",
        "_checks",
        "_masks",
        "_problem",
        "_schedule",
        "_backends",
        "_dispatch",
        "_api",
        "_cache _ring _stored masks sparse",
        "_parallel compat nn",
    ],
    "jflash._backends": ["base", "gathered", "xla gpu", "mosaic triton", "hopper"],
}
#: JAX makes no promise for what lies below these.
UNSTABLE = re.compile(
    r"jaxlib\b|jax\.(_src|core|custom_derivatives|experimental|extend|interpreters)\b"
)


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


MODULES = {module_of(path): path for path in PACKAGE.rglob("*.py")}


def nodes(path):
    return ast.walk(ast.parse(path.read_text()))


def imports(path):
    for node in nodes(path):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@functools.cache
def imported_by(module):
    """jflash's own modules that it names in an import, within a function too."""
    names = (x if x in MODULES else x.rpartition(".")[0] for x in imports(MODULES[module]))
    return {name for name in names if name in MODULES}


def part_of(folder, module):
    """The file or folder directly within `folder` that holds this module, if any does."""
    return module.split(".")[folder.count(".") + 1] if module.startswith(f"{folder}.") else None


def test_import_loads_only_jax():
    program = """
import sys, jax
before = set(sys.modules)
import jflash
print(*(set(sys.modules) - before))
"""
    new = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert {name.split(".")[0] for name in new} - sys.stdlib_module_names <= {"jflash", "jax"}
    assert "jax.experimental.pallas" not in new


@pytest.mark.parametrize("name", jflash.nn.__all__)
def test_public_names_of_the_layers(name):
    is_flax = name in ("linen", "nnx")
    pytest.importorskip("flax" if is_flax else name)
    public = [x for x in vars(getattr(jflash.nn, name)) if x[0] != "_"]
    layer = "MultiheadAttention" if name == "equinox" else "MultiHeadAttention"
    assert sorted(public) == [layer, *["attention_fn"] * is_flax]
    assert {x for x in vars(jflash.nn) if x[0] != "_"} <= set(jflash.nn.__all__)


def test_public_names():
    public = [name for name in vars(jflash) if not name.startswith("_")]
    functions = "attention attention_varlen explain merge ring_attention to_zigzag from_zigzag"
    functions += " paged_attention patch weights"
    functions += " context_parallel_attention"
    others = ["KVCache", "RESIDUAL_NAMES", "compat", "masks", "nn", "sparse"]
    assert sorted(public) == sorted(jflash.__all__) == sorted(functions.split() + others)
    compat = jflash.compat
    ported = compat.flash_attn, compat.pallas, compat.triton_ops
    for module in (jflash.masks, jflash.sparse, compat, *ported):
        assert sorted(name for name in vars(module) if name[0] != "_") == module.__all__


@pytest.mark.parametrize("folder", ["jflash", "benchmarks", "examples"])
def test_no_private_jax(folder):
    # That peer imports a private name that JAX has removed, and runs only if it is put back.
    paths = set((ROOT / folder).rglob("*.py")) - {ROOT / "benchmarks/peers/flash_hog.py"}
    names = [name for path in paths for name in imports(path)]
    assert "jax" in names
    assert not [name for name in names if name.startswith("jax._src")]


def test_unstable_names_live_in_two_files():
    def names(path):
        yield from imports(path)
        yield from (ast.unparse(x) for x in nodes(path) if isinstance(x, ast.Attribute))

    users = {module for module, path in MODULES.items() if any(map(UNSTABLE.match, names(path)))}
    assert users == {"jflash._jax.internals", "jflash._backends.mosaic.internals"}


@pytest.mark.parametrize("folder", LEVELS)
def test_imports_point_down(folder):
    level = {part: i for i, parts in enumerate(LEVELS[folder]) for part in parts.split()}
    parts = {module: part_of(folder, module) for module in MODULES}
    assert set(parts.values()) - {None, "__main__"} == set(level)
    assert not [
        f"{module} imports {other}"
        for module, part in parts.items()
        if part in level
        for other in imported_by(module)
        if parts[other] not in (None, part) and level[parts[other]] >= level[part]
    ]


def test_no_back_end_imports_another():
    names = {backend.name for backend in BACKENDS}
    for module in MODULES:
        if (part := part_of("jflash._backends", module)) is not None:
            used = {part_of("jflash._backends", other) for other in imported_by(module)}
            assert used & names <= {part}, module


def test_no_imports_form_a_cycle():
    graph = {module: imported_by(module) - {module} for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_a_class_name_has_one_meaning():
    classes = (x for path in MODULES.values() for x in nodes(path) if isinstance(x, ast.ClassDef))
    counts = collections.Counter(x.name.lstrip("_") for x in classes)
    # Each framework's layer has the name of the one that it replaces.
    assert [name for name, count in counts.items() if count > 1] == ["MultiHeadAttention"]


def test_the_reference_is_independent():
    assert not [x for x in imports(MODULES["jflash._selfcheck.reference"]) if x.startswith("j")]
