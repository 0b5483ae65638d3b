import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.glob("*.md"))]
NUMBER = r"-?\d+\.?\d*(?:e[-+]?\d+)?"


def name(page):
    return page.relative_to(ROOT).as_posix()


def examples(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def links(page):
    targets = re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [target for target in targets if "://" not in target]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=name)
def test_examples_run_without_warnings_and_print_what_their_comments_say(
    page, tmp_path, request, monkeypatch
):
    code = examples(page)
    if "datasets." in code:
        monkeypatch.setenv("JAXATTN_DATA", str(request.getfixturevalue("data_folder")))
    shutil.copytree(DOCS, tmp_path / "docs")
    (tmp_path / "examples.py").write_text(code, encoding="utf-8")
    command = [sys.executable, "-X", "utf8", "-W", "error", "examples.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8")
    assert (done.returncode, done.stderr) == (0, "")

    printed = [float(number) for number in re.findall(NUMBER, done.stdout)]
    comments = " ".join(re.findall(r"^print\(.*\)  # (.*)", code, re.MULTILINE))
    for shown, decimals in re.findall(r"(-?\d+\.(\d{3,}))", comments):
        assert pytest.approx(float(shown), abs=10.0 ** -len(decimals)) in printed


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_relative_links_resolve(page):
    for link in links(page):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


def test_the_index_lists_every_page_and_notebook():
    listed = {(DOCS / link).resolve() for link in links(DOCS / "README.md")}
    expected = {*DOCS.glob("*.md"), *ROOT.glob("notebooks/*.ipynb")} - {DOCS / "README.md"}
    assert {path.resolve() for path in expected} <= listed


@pytest.fixture(scope="module")
def make_api():
    return runpy.run_path(str(DOCS / "make_api.py"))


def test_every_public_name_has_a_docstring(make_api):
    documented = {f"{entry.owner}.{entry.name}": entry.doc for entry in make_api["entries"]()}
    assert {"jaxattn.fit", "jaxattn.attention.providers.payoffs", "Path.at"} <= documented.keys()
    assert [name for name, doc in documented.items() if not doc] == []


def test_the_api_reference_is_current(make_api):
    is_current = make_api["PAGE"].read_text("utf-8") == make_api["page"]()
    assert is_current, "run: python docs/make_api.py"
