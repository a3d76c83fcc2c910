"""The docs' examples run, and their links lead somewhere."""

import inspect
import re
import subprocess
import sys

import pytest

import nnxprof
from nnxprof._cli import _COMMANDS
from support.folders import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def examples(page):
    """A page's Python blocks, but for those that follow the comment `not run`."""
    blocks = re.findall(
        r"(<!-- not run -->\n+)?```python\n(.*?)^```", page.read_text(), re.S | re.M
    )
    return [code for skipped, code in blocks if not skipped]


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_a_pages_examples_run_in_order(page, tmp_path):
    (script := tmp_path / "example.py").write_text("\n".join(examples(page)))

    done = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_files_and_headings(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)

    for target, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)(?:#([^)]*))?\)", prose):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()

    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_the_reference_has_the_public_names_as_the_code_has_them():
    text = (ROOT / "docs/reference.md").read_text()
    quoted = set(re.findall(r"`([^`]+)`", text))
    rows = dict(re.findall(r"^\| `([A-Z]\w+)` \| (`.*) \|$", text, re.M))

    for name in set(nnxprof.__all__) - {"memory"}:
        value = getattr(nnxprof, name)
        if inspect.isfunction(value):
            assert f"{name}({', '.join(inspect.signature(value).parameters)})" in quoted
        else:
            assert name in quoted
    for name, members in rows.items():
        listed = set(re.findall(r"`(\w+)", members))
        assert listed >= {x for x in vars(getattr(nnxprof, name)) if not x.startswith("_")}
        assert all(member in inspect.getsource(getattr(nnxprof, name)) for member in listed)
    assert len(rows) == 7
    assert {x.split()[1] for x in quoted if x.startswith("nnxprof ")} == set(_COMMANDS)
