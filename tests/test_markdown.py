"""The Markdown files as they are read in the repository: links resolve, and generated pages are up to date."""

import re
import runpy
from pathlib import Path

import pytest
from helpers.data import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("plugins/*/*.md")])


def read_prose(page: Path) -> str:
    """Return the text of `page` without its fenced code blocks."""
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def find_anchors(page: Path) -> set[str]:
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def is_link_valid(page: Path, link: str) -> bool:
    relative_path, _, anchor = link.partition("#")
    target = page.parent / relative_path if relative_path else page
    return target.exists() and (not anchor or anchor in find_anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_relative_links_resolve(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", read_prose(page))
    assert [link for link in links if not is_link_valid(page, link)] == []


def test_reference_pages_match_code():
    build_pages = runpy.run_path(str(ROOT / "scripts/build_reference.py"))["build_pages"]
    for path, expected in build_pages().items():
        is_current = path.read_text(encoding="utf-8") == expected
        assert is_current, f"docs/{path.name} is out of date. Run: python scripts/build_reference.py"
