"""The example notebook runs in a real kernel."""

import re

import pytest

from tests.conftest import ROOT


@pytest.mark.slow
def test_the_notebook_learns_from_the_graph_and_scores_a_new_month(tmp_path, monkeypatch):
    import nbformat  # A GPU host collects this file too, and need not have Jupyter.
    from nbclient import NotebookClient

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(ROOT / "examples" / "churn.ipynb", as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    printed = "".join(output.get("text", "") for output in outputs)
    (warning,) = re.findall(r"(?i).*warning.*", printed)
    assert "'student'" in warning and any("image/png" in output.get("data", {}) for output in outputs)
    assert int(re.search(r"(\d+)% of the 100 customers at the highest risk left, against 10%", printed)[1]) >= 70
