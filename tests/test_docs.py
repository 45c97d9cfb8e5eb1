"""The examples in the README, the manual and the docstrings run, and their links lead somewhere."""

import doctest
import functools
import json
import operator
import os
import pathlib
import re
import subprocess
import sys
import types

import pytest

import jflash

ROOT = pathlib.Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
GUIDES = sorted(ROOT.glob("docs/guides/*.md"))
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))

pytestmark = pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")


def short_name(page):
    return str(page.relative_to(ROOT)).removeprefix("docs/")


def markdown(page):
    if page.suffix != ".ipynb":
        return page.read_text()
    cells = json.loads(page.read_text())["cells"]
    return "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")


def prose(page):
    """Without the code, in which a comment looks like a heading and `x[0](y)` like a link."""
    return re.sub(r"^```.*?^```$", "", markdown(page), flags=re.DOTALL | re.MULTILINE)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```\n", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=short_name)
def test_every_code_block_is_of_a_kind_that_runs(page):
    """A block that is marked as text is a formula or a diagram, and no code."""
    kinds = ["python", "sh"] if page == README else ["python", "text"]
    assert page.read_text().count("```") == 2 * sum(len(blocks(page, kind)) for kind in kinds)


@pytest.mark.parametrize("page", GUIDES, ids=short_name)
def test_a_guide_opens_with_an_example(page):
    introduction = page.read_text().split("\n## ")[0]
    assert "```python" in introduction


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=short_name)
def test_code_blocks(page, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    code = "\n".join(blocks(page, "python"))
    for framework in ("flax", "haiku", "equinox", "keras"):
        if f"import {framework}" in code:
            pytest.importorskip(framework)
    exec(code, {"__name__": __name__})


@pytest.mark.skipif(
    not os.environ.get("JFLASH_INSTALL"), reason="set JFLASH_INSTALL=1 to install from an index"
)
@pytest.mark.timeout(900)
def test_the_readme_in_an_empty_environment(tmp_path):
    """pip builds a wheel from the clone. The Python code then runs outside the clone."""
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    path = f"{tmp_path / 'venv/bin'}{os.pathsep}{os.environ['PATH']}"
    kept = {name: x for name, x in os.environ.items() if name not in ("PYTHONPATH", "XLA_FLAGS")}
    run = functools.partial(subprocess.run, env=kept | {"PATH": path}, check=True)
    (commands,), (code,) = blocks(README, "sh"), blocks(README, "python")
    run(["bash", "-ec", commands], cwd=ROOT)
    is_installed = "assert 'site-packages' in jflash.__file__ and jnp.isfinite(out).all()"
    run(["python", "-c", code + is_installed], cwd=tmp_path)


@pytest.mark.parametrize("name", [*jflash.nn.__all__, "linen.attention_fn.__class__"])
def test_a_layers_docstring(name):
    pytest.importorskip("flax" if name.startswith(("linen", "nnx")) else name)
    test_docstring(operator.attrgetter(name)(jflash.nn))


@pytest.mark.parametrize(
    "function",
    [
        jflash.attention,
        jflash.attention_varlen,
        jflash.context_parallel_attention,
        jflash.explain,
        jflash.masks,
        jflash.merge,
        jflash.patch,
        jflash.ring_attention,
        jflash.to_zigzag,
        jflash.sparse,
        jflash.compat.flash_attn,
        jflash.compat.pallas,
        jflash.compat.triton_ops,
    ],
)
def test_docstring(function):
    (example,) = doctest.DocTestFinder(recurse=False).find(function, globs={})
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > failed == 0


def public_names(module):
    """The full names of all that is in its `__all__`, and in that of the modules there."""
    for name in module.__all__:
        full_name = f"{module.__name__}.{name}"
        if isinstance(member := getattr(module, name), types.ModuleType):
            yield from public_names(member)
        else:
            yield full_name


def test_the_api_reference_has_every_public_name():
    for framework in ("flax", "haiku", "equinox", "keras"):
        pytest.importorskip(framework)
    text = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    listed = re.findall(r"^::: (\S+)", text, re.MULTILINE)
    # A private class is there to lend its docstring to a public instance or result.
    public = [name for name in listed if "._" not in name]
    assert sorted(public) == sorted(public_names(jflash))


@pytest.mark.parametrize("page", PAGES + NOTEBOOKS, ids=short_name)
def test_links(page):
    """As a repository's host resolves them. `mkdocs build` checks those of the built manual."""

    def anchors(page):
        titles = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    broken = []
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        path = page.parent / target if target else page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append(f"{target}#{anchor}")
    assert not broken


@pytest.mark.parametrize("page", PAGES, ids=short_name)
def test_the_files_that_a_page_names_exist(page):
    paths = re.findall(r"`((?:jflash|tests|benchmarks|docs)/[\w./-]*)`", prose(page))
    missing = {path for path in paths if not (ROOT / path).exists()}
    # The first is a placeholder, and the benchmarks make the two folders when they run.
    assert missing <= {"tests/sets/NAME.txt", "benchmarks/results", "docs/results"}
