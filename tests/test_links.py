"""Every relative link of the README and the manual leads to a file, and to a heading in it."""

import re
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest

from helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCED = re.compile(r"^ *(`{3,}).*?^ *\1 *$", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\]\(<?([^)>\s]+)|^\[[^\]]+\]: +(\S+)|(?:src|href)=\"([^\"]+)", re.MULTILINE)


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    """Names the headings as GitHub does."""
    seen = Counter()
    for heading in re.findall(r"^#+ +(.*)", prose(page), re.MULTILINE):
        text = re.sub(r"\]\(.*?\)", "", heading).strip().lower()
        name = re.sub(r"[^\w -]", "", text).replace(" ", "-")
        yield f"{name}-{seen[name]}" if seen[name] else name
        seen[name] += 1


def dead_links(page):
    for link in map("".join, LINK.findall(re.sub(r"`[^`]*`", "", prose(page)))):
        url = urlsplit(link)
        if url.scheme or url.netloc:
            continue
        target = page.parent / unquote(url.path) if url.path else page
        has_anchors = url.fragment and target.suffix == ".md"
        if not target.exists() or (has_anchors and unquote(url.fragment) not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_no_dead_link(page):
    assert list(dead_links(page)) == []


def test_dead_links_are_noticed(tmp_path):
    (tmp_path / "b.md").write_text("# The `--from` flag\n```\n# comment\n```\n## Two\n## Two\n")
    (page := tmp_path / "a.md").write_text(
        "[a](b.md#the---from-flag) [`b`](b.md#two-1) [c](https://example.org/c) `[d](code)`\n"
        '[e](b.md#comment) [f](c.md) [g](#two) <img src="h.svg">\n'
    )
    assert list(dead_links(page)) == ["b.md#comment", "c.md", "#two", "h.svg"]
