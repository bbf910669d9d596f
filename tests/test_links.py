"""Every link in the docs, and every mention of a page in another file, leads to a file and a heading that exist."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.S | re.M)


def anchors(page):
    """Returns the anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, start):
    path, _, anchor = link.partition("#")
    target = start.parent / path if path else start
    return target.exists() and (not anchor or anchor in anchors(target))


def test_every_link_in_the_docs_resolves():
    pages = [ROOT / "README.md", ROOT / "CHANGELOG.md", *(ROOT / "docs").rglob("*.md")]
    links = [(page, link) for page in pages for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))]
    assert links
    assert [f"{page.relative_to(ROOT)}: {link}" for page, link in links if not resolves(link, page)] == []


def test_every_page_that_a_file_mentions_exists():
    search = ["git", "grep", "-IoE", r"\bdocs/[a-z/-]+\.md(#[a-z0-9-]+)?"]
    mentions = subprocess.check_output(search, cwd=ROOT, text=True).splitlines()
    assert [mention for mention in mentions if not resolves(mention.rpartition(":")[2], ROOT / "README.md")] == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in (ROOT / "docs").rglob("*.md") if f"({page.relative_to(ROOT)})" not in readme] == []
