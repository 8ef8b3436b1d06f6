"""The manual's links, index and task pages stay in order as the project changes."""

import re

import pytest

from e2e.sandbox.programs import PROJECT

DOCS = PROJECT / "docs"
PAGES = sorted([*PROJECT.glob("*.md"), *DOCS.rglob("*.md")])
SOURCE_FOLDERS = "allocator|charts|cli|controller|domain|e2e|hack|kube|kubeletplugin|simulator|tests|vendors"


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def links(page):
    """Yield the file and the anchor of each link that stays inside the project."""
    for target in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    broken = [
        f"{page.relative_to(PROJECT)}: {path.name}#{anchor}"
        for page in PAGES
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_every_source_path_that_a_page_names_exists():
    missing = [
        f"{page.relative_to(PROJECT)}: {path}"
        for page in PAGES
        for path in re.findall(rf"`((?:{SOURCE_FOLDERS})/[\w./-]*)`", prose(page))
        if not (PROJECT / path).exists()
    ]
    assert missing == []


def test_the_index_lists_every_page():
    index = DOCS / "README.md"
    listed = {path for path, _ in links(index)}
    assert set(DOCS.rglob("*.md")) - listed == {index}


@pytest.mark.parametrize("page", sorted(DOCS.glob("tasks/*.md")), ids=lambda page: page.stem)
def test_a_task_page_shows_a_command_with_its_output_before_its_first_section(page):
    introduction = page.read_text().partition("\n## ")[0]
    assert re.search(r"(?ms)^```console\n\$ .*?^[^$`\s]", introduction)
