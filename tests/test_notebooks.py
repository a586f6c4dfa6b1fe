"""Each notebook runs from the top, and finds what its text says that it finds."""

import json

import nbformat
import pytest
from nbclient import NotebookClient

from tests.conftest import ROOT

FOLDER = ROOT / "notebooks"
FINDS = {
    "01": ["gpt_neox.layers.5.attention", "Cure: attention=sdpa"],
    "02": ["collapse: overflow in B", "('arithmetic', 'model.layers.0.self_attn')"],
    "03": ["Rounding explains every difference", "The all-reduce is missing"],
    "04": ["Rounding explains every difference", "act-order ignored"],
    "05": ["emulation"],
    "06": ["c_attn.g_idx", "('failed', 'load', 'transformer.h.0.attn.c_attn')"],
    "07": ["TorchLinear", "planted fault: sums in 16 bits"],
}


def printed(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    texts = (o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs)
    return " ".join(" ".join(texts).split())


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
class TestNotebook:
    def test_is_saved_with_its_outputs(self, path):
        notebook = nbformat.read(path, 4)
        assert all(words in printed(notebook) for words in FINDS[path.name[:2]])
        assert str(ROOT) not in json.dumps(notebook)

    @pytest.mark.slow
    def test_runs(self, path):
        notebook = nbformat.read(path, 4)
        NotebookClient(notebook, timeout=1800, resources={"metadata": {"path": FOLDER}}).execute()
        text = printed(notebook)
        assert [words for words in FINDS[path.name[:2]] if words not in text] == [], text
