"""The package's layout: what importing it loads, and which way its imports point."""

import ast
import pathlib
import subprocess
import sys

import pytest

import jflash

ROOT = pathlib.Path(__file__).parents[1]
#: A module may import only those before it.
LAYERS = [
    "_opaque",
    "_static",
    "_debugging",
    "_target",
    "_fingerprint",
    "_sharding",
    "_partitioning",
    "_symbolic",
    "_transforms",
    "_replay",
    "_pickling",
    "_deterministic",
    "_hoist",
    "_hiding",
    "_checks",
    "_known",
    "_precision",
    "_dropout",
    "_terms",
    "_masks",
    "_visibility",
    "_spoiled",
    "_shards",
    "_tables",
    "_conditions",
    "_translate",
    "_normaliser",
    "_problem",
    "_idle",
    "_sparse_problem",
    "_schedule",
    "_backends",
    "_stretch",
    "_local",
    "_reverse_only",
    "_autodiff",
    "_term_arguments",
    "_arguments",
    "_captures",
    "_caller",
    "_attention",
    "_varlen",
    "_ring",
    "_explain",
    "_plot",
    "masks",
    "_merge",
    "sparse",
    "compat",
    "nn",
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def own_imports(path):
    return {name.split(".")[1] for name in imports(path) if name.startswith("jflash.")}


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
    pytest.importorskip("haiku" if name == "haiku" else "flax")
    public = [x for x in vars(getattr(jflash.nn, name)) if x[0] != "_"]
    assert sorted(public) == ["MultiHeadAttention", *["attention_fn"] * (name != "haiku")]
    assert {x for x in vars(jflash.nn) if x[0] != "_"} <= {"haiku", "linen", "nnx"}


def test_public_names():
    public = [name for name in vars(jflash) if not name.startswith("_")]
    functions = "attention attention_varlen explain merge ring_attention to_zigzag from_zigzag"
    others = ["RESIDUAL_NAMES", "compat", "masks", "nn", "sparse"]
    assert sorted(public) == jflash.__all__ == sorted(functions.split() + others)
    compat = jflash.compat
    for module in (jflash.masks, jflash.sparse, compat, compat.flash_attn, compat.triton_ops):
        assert sorted(name for name in vars(module) if name[0] != "_") == module.__all__


@pytest.mark.parametrize("folder", ["jflash", "benchmarks", "examples"])
def test_no_private_jax(folder):
    names = [name for path in (ROOT / folder).rglob("*.py") for name in imports(path)]
    assert "jax" in names
    assert not [name for name in names if name.startswith("jax._src")]


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_point_one_way(layer):
    package = ROOT / "jflash"
    for path in [*(package / layer).rglob("*.py")] or [package / f"{layer}.py"]:
        assert own_imports(path) <= set(LAYERS[: LAYERS.index(layer) + 1]), path


def test_the_reference_is_independent():
    assert not [
        name for name in imports(ROOT / "jflash/_selfcheck/reference.py") if name.startswith("j")
    ]
