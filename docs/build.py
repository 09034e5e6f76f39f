"""Make the tutorial's notebook from its page, run every notebook, and draw the manual's figures."""

import base64
import re
import sys
import tempfile
from pathlib import Path

import jupytext
import matplotlib.pyplot as plt
import nbformat
from nbclient import NotebookClient

DOCS = Path(__file__).resolve().parent
NOTEBOOKS, FIGURES = DOCS.parent / "notebooks", DOCS / "figures"
TUTORIAL = NOTEBOOKS / "0_tutorial.ipynb"
WIDGET = "application/vnd.jupyter.widget-view+json"


def tutorial_cells():
    """A notebook draws its own figures, and its links start from another folder."""
    page = re.sub(r"!\[.*\n\n", "", (DOCS / "tutorial.md").read_text(encoding="utf-8"))
    return jupytext.reads(re.sub(r"\]\((?=\w+\.md)", "](../docs/", page), "md").cells


def run(notebook, path):
    with tempfile.TemporaryDirectory() as folder:
        client = NotebookClient(
            notebook, timeout=120, store_widget_state=False, record_timing=False
        )
        client.execute(cwd=folder)
    for number, cell in enumerate(notebook.cells):
        cell.id, cell.metadata = str(number), {}
        if "outputs" in cell:  # A progress bar means nothing once its kernel has gone.
            cell.outputs = [x for x in cell.outputs if WIDGET not in x.get("data", {})]
    nbformat.write(notebook, path)


def build_tutorial():
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    notebook = nbformat.v4.new_notebook(cells=tutorial_cells(), metadata={"kernelspec": kernel})
    run(notebook, TUTORIAL)
    shown = [x.get("data", {}) for cell in notebook.cells for x in cell.get("outputs", [])]
    for number, image in enumerate((x["image/png"] for x in shown if "image/png" in x), start=1):
        (FIGURES / f"tutorial_{number}.png").write_bytes(base64.b64decode(image))


def draw_readme_figure():
    readme = (DOCS.parent / "README.md").read_text(encoding="utf-8")
    exec(re.search(r"```python\n(.*?)```", readme, re.S)[1], {})
    plt.legend(loc="upper left")
    plt.savefig(FIGURES / "forecast.png", dpi=85)


if __name__ == "__main__":
    draw_readme_figure()
    for path in map(Path, sys.argv[1:]) if sys.argv[1:] else sorted(NOTEBOOKS.glob("*.ipynb")):
        if path.name == TUTORIAL.name:
            build_tutorial()
        else:
            run(nbformat.read(path, as_version=4), path)
