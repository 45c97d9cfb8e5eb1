"""The examples in the README, the manual and the docstrings run, and their links lead somewhere."""

import doctest
import pathlib
import re

import pytest

import jflash

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

pytestmark = pytest.mark.filterwarnings("ignore:jflash runs its slow XLA back end")


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.name
)
def test_code_blocks(page, monkeypatch):
    monkeypatch.setenv("MPLBACKEND", "agg")
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize(
    "function",
    [
        jflash.attention,
        jflash.attention_varlen,
        jflash.explain,
        jflash.masks,
        jflash.merge,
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
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
