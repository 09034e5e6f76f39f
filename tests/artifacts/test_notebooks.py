"""The notebooks are stored executed, and still run."""

import nbformat
import pytest
from artifacts.commands import ROOT
from nbclient import NotebookClient

from docs import build

pytestmark = pytest.mark.artifacts


@pytest.fixture(params=sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def notebook(request):
    return nbformat.read(request.param, as_version=4)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def count_figures(notebook):
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    return sum("image/png" in output.get("data", {}) for output in outputs)


def test_stored_outputs_come_from_one_run_in_order(notebook):
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))


def test_stored_outputs_hold_no_warning(notebook):
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    assert [output.text for output in outputs if output.get("name") == "stderr"] == []


def test_the_tutorials_notebook_is_made_from_its_page():
    stored = nbformat.read(build.TUTORIAL, as_version=4).cells
    assert [cell.source for cell in stored] == [cell.source for cell in build.tutorial_cells()]
    page = (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")
    assert sum(cell.cell_type == "code" for cell in stored) == page.count("```python")


def test_notebook_runs_and_draws_its_figures(notebook, tmp_path):
    stored_figures = count_figures(notebook)
    NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)
    assert count_figures(notebook) == stored_figures > 0


def test_the_progress_bar_of_a_fit_is_a_widget_that_fills(tmp_path):
    code = "import numpyro as n, scanflow\n"
    code += "scanflow.fit(0, lambda: n.sample('x', n.distributions.Normal()))"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    (widgets,) = notebook.metadata.widgets.values()
    (bar,) = (
        x["state"] for x in widgets["state"].values() if x["model_name"] == "FloatProgressModel"
    )
    assert bar["value"] == bar["max"] and bar["bar_style"] == "success"
