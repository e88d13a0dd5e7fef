"""The documentation's links lead somewhere, and its lists are whole."""

import re
from pathlib import Path

import pytest

from moe_hal import plugin

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def links(page):
    """Pairs of a file and an anchor, which may be empty."""
    targets = re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page)))
    parts = (target.partition("#") for target in targets)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_to_a_file_and_to_one_heading(page):
    for file, anchor in links(page):
        assert file.exists(), f"{page.name} links to {file}"
        assert not anchor or anchors(file).count(anchor) == 1, f"{page.name} links to {file.name}#{anchor}"


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {file for file, _ in links(PAGES[0])}


def test_the_backend_guide_lists_exactly_the_names_of_the_plugin_module():
    table = prose(ROOT / "docs" / "adding-a-backend.md").partition("## What `moe_hal.plugin` offers")[2]
    listed = re.findall(r"`(\w+)`", " ".join(row.split("|")[1] for row in table.splitlines() if row.startswith("|")))
    assert sorted(listed) == sorted(plugin.__all__)
