"""The Markdown files lead only to pages, headings and source files that exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("examples/*.md"), *ROOT.glob("docs/**/*.md")])

LINK = re.compile(r"\]\((?!\w+://)([^)]+)\)")
SOURCE_PATH = re.compile(
    r"(?<![\w./-])(?:\.ci|bench|cmake|docs|examples|include|python|scripts|src|tests)/[\w./*-]*"
)

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def target(page, link):
    path = link.partition("#")[0]
    return (page.parent / path).resolve() if path else page.resolve()


def resolves(page, link):
    file, anchor = target(page, link), link.partition("#")[2]
    return file.exists() and (not anchor or anchor in anchors(file))


@each_page
def test_links_resolve(page):
    assert [link for link in LINK.findall(prose(page)) if not resolves(page, link)] == []


@each_page
def test_source_paths_exist(page):
    paths = {path.rstrip("./") for path in SOURCE_PATH.findall(page.read_text())}
    assert {path for path in paths if not any(ROOT.glob(path))} == set()


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {target(index, link) for link in LINK.findall(prose(index))}
    assert {page.resolve() for page in ROOT.glob("docs/**/*.md") if page != index} <= listed
