"""The code in the manual runs, and its links lead somewhere."""

import doctest
import importlib
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import streamds

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def code_of(page):
    blocks = re.findall(r"(<!-- not run -->\s*)?```python\n(.*?)```", page.read_text(), re.DOTALL)
    return "\n".join(code for not_run, code in blocks if not not_run)


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path):
    (tmp_path / "docs").symlink_to(ROOT / "docs")  # The README reads sample files, as in a clone.
    ran = subprocess.run([sys.executable, "-c", code_of(page)], cwd=tmp_path, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr


def test_the_readme_runs_all_its_examples_and_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert "<!-- not run -->" not in readme
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in readme] == []


def test_nothing_says_to_install_streamds_from_an_index():
    files = [*PAGES, *ROOT.glob("docs/examples/*.py"), *ROOT.glob("streamds/**/*.py")]
    assert [file for file in files if re.search(r"streamds\[|pip install [-\w '\"]*\bstreamds", file.read_text())] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_docstring_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [found.name for found in pkgutil.walk_packages(streamds.__path__, "streamds.")]
    modules = [importlib.import_module(name) for name in names if not re.search("integrations|__main__", name)]
    results = [doctest.testmod(module) for module in modules]
    assert sum(result.attempted for result in results) > 20
    assert not sum(result.failed for result in results)


def test_the_quickstart_learns_and_resumes():
    output = subprocess.check_output([sys.executable, ROOT / "docs/examples/quickstart.py"], text=True)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", output)]
    assert losses[-1] < losses[0] / 5
    assert "equal those of a run that never stopped" in output


def test_nothing_heavy_is_imported_before_it_is_needed():
    heavy = {"torch", "transformers", "pandas", "tensorflow", "ray", "s3fs"}
    script = f"import sys, streamds, streamds.cli; print(*{heavy} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


def test_the_api_page_names_everything_public():
    page = (ROOT / "docs/api.md").read_text()
    kinds = [streamds.Dataset, streamds.Loader, streamds.Column, streamds.Batch, streamds.Writer, streamds.Cache]
    members = {name for kind in kinds for name in dir(kind) if not name.startswith("_") and not hasattr(dict, name)}
    assert [name for name in (*streamds.__all__, *members) if not re.search(rf"`{name}[`(]", page)] == []
