"""Runs tutorial.md, renews its printed output and its pictures, and writes it as a notebook.

python docs/render_tutorial.py
"""

import contextlib
import io
import re
import runpy
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat

DOCS = Path(__file__).resolve().parent
PAGE = DOCS / "tutorial.md"
NOTEBOOK = DOCS / "tutorial.ipynb"
# A Python block, then the place for what it prints and the picture that it draws, if it has those
STEP = re.compile(
    r"^```python\n(?P<code>.*?)^```\n"
    r"(?:\n```text\n(?P<printed>.*?)^```\n)?"
    r"(?:\n!\[[^\]]*\]\((?P<picture>[^)]*)\)\n)?",
    re.DOTALL | re.MULTILINE,
)
PIXELS_PER_INCH = 110  # An 8-inch figure then fills the width of the site's text.


def rendered(page: str) -> str:
    """The page with what its blocks print now. Their pictures are saved on the way."""
    names = {}

    def run(step: re.Match) -> str:
        script = Path("step.py")
        script.write_text(step["code"], "utf-8")
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            names.update(runpy.run_path(str(script), names))
        if step["picture"]:
            plt.savefig(DOCS / step["picture"], dpi=PIXELS_PER_INCH, bbox_inches="tight")
            plt.close("all")
        if step["printed"] is None:
            return step[0]
        return (
            page[step.start() : step.start("printed")]
            + printed.getvalue()
            + page[step.end("printed") : step.end()]
        )

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        return STEP.sub(run, page)


def notebook(page: str) -> nbformat.NotebookNode:
    """The page's text and code as cells. Running them gives the output and the pictures."""
    parts = STEP.split(page)
    stride = STEP.groups + 1
    cells = [nbformat.v4.new_markdown_cell(parts[0].strip())]
    for code, text in zip(parts[1::stride], parts[stride::stride], strict=True):
        cells.append(nbformat.v4.new_code_cell(code.strip()))
        cells.append(nbformat.v4.new_markdown_cell(text.strip()))
    for number, cell in enumerate(cells):
        cell.id = f"cell-{number}"  # Random ones would change the file at each run.
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel})


if __name__ == "__main__":
    plt.switch_backend("agg")
    page = rendered(PAGE.read_text("utf-8"))
    PAGE.write_text(page, "utf-8")
    nbformat.write(notebook(page), NOTEBOOK)
