import re

import pytest

from tests.support.schemas import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
ARCHITECTURE = (ROOT / "docs/architecture.md").read_text()


def test_the_architecture_page_names_every_folder_and_only_paths_that_exist():
    named = set(re.findall(r"`(\w+/[\w/.]*)`", ARCHITECTURE))
    assert [path for path in named if not (ROOT / path).exists()] == []
    for package in ("decision", "treepass", "deployments"):
        folders = {
            f"{package}/{init.parent.name}/" for init in ROOT.glob(f"{package}/*/__init__.py")
        }
        assert folders <= named
    tests = set(re.findall(r"`(test_\w+\.py)`", ARCHITECTURE))
    assert tests <= {path.name for path in ROOT.glob("tests/**/*.py")}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in {re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles}
