import re

import pytest

from tests.support.schemas import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()


def test_the_architecture_page_names_every_folder_and_only_paths_that_exist():
    packages = re.findall(r"(?m)^\| `([\w/]+)/` \|.*\|(.*)\|$", ARCHITECTURE)
    assert len(packages) == 7
    for package, cell in packages:
        folders = {init.parent.name for init in ROOT.glob(f"{package}/*/__init__.py")}
        assert set(re.findall(r"`(\w+)/`", cell)) == folders
    named = re.findall(r"`(\w+/[\w/.]+)`", ARCHITECTURE)
    assert [path for path in named if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}
