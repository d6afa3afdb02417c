"""The manual and the examples run as written, and the manual's links and names are real."""

import json
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import matplotlib.pyplot as plt
import pytest

import drmpc as dr
from drmpc.control.solvers.registry import SOLVERS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs a script in an empty folder, and returns what it printed and left there."""
    plt.switch_backend("agg")
    monkeypatch.setattr(plt, "show", lambda: plt.close("all"))
    monkeypatch.chdir(tmp_path)

    def run_script(path):
        monkeypatch.setattr(sys, "argv", [str(path)])
        names = runpy.run_path(str(path), run_name="__main__")
        return names, capsys.readouterr().out

    with mock.patch.dict(SOLVERS):  # A page may add one.
        yield run_script


def script_of(page, folder):
    script = folder / "page.py"
    script.write_text("\n".join(BLOCK.findall(page.read_text("utf-8"))), "utf-8")
    return script


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page != TUTORIAL and BLOCK.search(page.read_text("utf-8"))],
    ids=lambda page: page.name,
)
def test_the_python_blocks_of_a_page_run_in_order(page, run, tmp_path):
    assert run(script_of(page, tmp_path))[0]["dr"] is dr


def test_the_tutorial_ends_as_its_text_says(run, tmp_path):
    names, printed = run(script_of(TUTORIAL, tmp_path))
    assert "a cycle of 48 steps" in printed
    assert printed.count("Verdict: met.") == 2
    too_warm = {name: (one.states[0, :, 0] > 5).mean() for name, one in names["study"].items()}
    assert too_warm["certified"] < 0.05 < 0.4 < too_warm["nominal"] < 0.5
    assert names["study"]["certified"].states[0, :, 0].mean() == pytest.approx(4.85, abs=0.03)


def test_the_notebook_is_the_tutorial():
    """If this fails, run docs/render_tutorial.py."""
    cells = json.loads(TUTORIAL.with_suffix(".ipynb").read_text("utf-8"))["cells"]
    page = re.sub(
        r"^```text\n.*?^```|^!\[.*?\)$", "", TUTORIAL.read_text("utf-8"), flags=re.DOTALL | re.MULTILINE
    )
    assert ["".join(cell["source"]) for cell in cells] == [part.strip() for part in BLOCK.split(page)]


@pytest.mark.parametrize("example", sorted((ROOT / "examples").glob("*.py")), ids=lambda path: path.name)
def test_an_example_runs_and_shows_something(example, run):
    assert run(example)[1].strip()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(
        r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", BLOCK.sub("", page.read_text("utf-8"))
    ):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], (
                file
            )


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/reference.md").read_text("utf-8")))
    assert set(dr.__all__) <= listed
