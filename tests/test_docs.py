"""The examples in the README, the manual and the docstrings run, and their links lead somewhere."""

import doctest
import functools
import operator
import os
import pathlib
import re
import subprocess
import sys

import pytest

import jflash

ROOT = pathlib.Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]

pytestmark = pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```\n", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_code_block_is_of_a_kind_that_runs(page):
    run = blocks(page, "python") + (blocks(page, "sh") if page == README else [])
    assert page.read_text().count("```") == 2 * len(run)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_code_blocks(page, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    code = "\n".join(blocks(page, "python"))
    for framework in ("flax", "haiku", "equinox"):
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


@pytest.mark.parametrize("name", ["linen", "nnx", "haiku", "linen.attention_fn.__class__"])
def test_a_layers_docstring(name):
    pytest.importorskip("haiku" if name == "haiku" else "flax")
    test_docstring(operator.attrgetter(name)(jflash.nn))


@pytest.mark.parametrize(
    "function",
    [
        jflash.attention,
        jflash.attention_varlen,
        jflash.explain,
        jflash.masks,
        jflash.merge,
        jflash.ring_attention,
        jflash.to_zigzag,
        jflash.sparse,
        jflash.compat.flash_attn,
        jflash.compat.triton_ops,
    ],
)
def test_docstring(function):
    (example,) = doctest.DocTestFinder(recurse=False).find(function, globs={})
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted > failed == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    def headings(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}

    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not heading or heading in headings(path), f"{target}#{heading}"
