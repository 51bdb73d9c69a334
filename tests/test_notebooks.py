"""The notebooks run offline, and are stored with their outputs."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))

pytestmark = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def get_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def get_outputs(notebook):
    return [output for cell in get_code_cells(notebook) for output in cell.outputs]


def count_plots(notebook):
    return sum("image/png" in output.get("data", {}) for output in get_outputs(notebook))


def get_warnings(notebook):
    errors = "".join(
        output.text for output in get_outputs(notebook) if output.get("name") == "stderr"
    )
    # Without oneDAL, the backends notebook is expected to issue a fallback warning.
    lines = [line for line in errors.splitlines() if "The onedal backend" not in line]
    return [line for line in lines if "Warning: " in line]


def test_execution_reproduces_plots_without_warnings(path, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    stored, notebook = nbformat.read(path, 4), nbformat.read(path, 4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    assert count_plots(notebook) == count_plots(stored) > 0
    assert get_warnings(notebook) == []


def test_stored_execution_counts_are_sequential(path):
    notebook = nbformat.read(path, 4)
    counts = [cell.execution_count for cell in get_code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1))


def test_stored_outputs_have_no_warning_or_local_path(path):
    notebook = nbformat.read(path, 4)
    assert get_warnings(notebook) == []
    for output in get_outputs(notebook):
        data = output.get("data", {})
        text = output.get("text", "") + data.get("text/plain", "") + data.get("text/html", "")
        assert not re.search(r"site-packages|(?<![\w./])/(tmp|home|work|Users)/", text)
