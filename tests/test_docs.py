import re
import runpy

import pytest

import tfglow
from tests.support import ROOT

pytestmark = pytest.mark.quick
README = ROOT / "README.md"
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
WRITTEN = [page for page in PAGES if page.name not in ("CHANGELOG.md", "api.md", "flags.md")]
SOURCE_SUFFIXES = (".py", ".sh", ".yaml", ".md", ".html", ".js")


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def leads_somewhere(target, anchor):
    return target.exists() and (not anchor or anchor in anchors(target))


def test_the_flag_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "flag_reference.py"))
    assert script["PAGE"].read_text() == script["render"](), "run: python scripts/flag_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert leads_somewhere(target, anchor), f"{path}#{anchor}"


def test_the_pages_that_code_and_scripts_name_exist():
    files = [ROOT / "Dockerfile", ROOT / "pyproject.toml", ROOT / ".ci" / "run", *ROOT.glob("*.py")]
    for folder in ("benchmarks", "data_loaders", "examples", "scripts", "tests", "tfglow"):
        files += [path for path in (ROOT / folder).rglob("*") if path.suffix in SOURCE_SUFFIXES]
    broken = []
    for file in files:
        for path, anchor in re.findall(r"(docs/[\w-]+\.md)#?([\w-]*)", file.read_text()):
            if not leads_somewhere(ROOT / path, anchor):
                broken.append(f"{file}: {path}#{anchor}")
    assert broken == []


@pytest.mark.parametrize("page", WRITTEN, ids=lambda page: page.name)
def test_the_files_that_a_page_names_exist(page):
    pattern = r"(?<![\w/])(?:benchmarks|data_loaders|examples|scripts|tests|tfglow)/[\w/]+\.(?:py|sh)"
    assert [path for path in re.findall(pattern, page.read_text()) if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page():
    assert [page.name for page in MANUAL if f"(docs/{page.name})" not in README.read_text()] == []


def test_the_changelog_and_the_citation_have_this_version():
    assert f"\n## {tfglow.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()
    assert f"\nversion: {tfglow.__version__}\n" in (ROOT / "CITATION.cff").read_text()
