"""Each notebook runs from the top, and finds what its text says that it finds."""

import json
import re

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient

from tests.conftest import ROOT

FOLDER = ROOT / "notebooks"
FINDS = {
    "01": ["Partial cure: attention=sdpa"],
    "02": ["overflow in B", "a wrong result in B"],
    "03": ["The all-reduce is missing"],
    "04": ["act-order ignored"],
    "05": ["emulation"],
    "06": ["c_attn.g_idx"],
    "07": ["behaves as if `attn_logit_softcapping` were unset", "planted fault: sums in 16 bits"],
    "08": ["tensor(True), tensor(False)"],
    "09": [
        "collapse: quantization",
        "Each side computes what its weights say",
        "Improvement: leave 12 of 210",
        "Run in the side's own engine",
        "dynamic = {",
    ],
    "10": ["sent to expert 6, on rank 1, are wrong"],
    "11": ["enable_prefix_caching=false", "took 3 engine starts", "--no-enable-prefix-caching"],
    "12": [
        "Interleaved RoPE reproduces it",
        "In the port, that is blocks.0.attn",
        "channels 576 to",
    ],
    "13": ["a context past 1,001 tokens", "bmm"],
    "14": ["taken after temperature 0.7", "grows with position", "model.layers.1.mlp.down_proj"],
    "15": ["0 errors", "no rounding of the other side's", "blk.7.ffn_gate"],
}


def printed(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    texts = (o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs)
    return " ".join(" ".join(texts).split())


def check(notebook, path):
    stated = re.findall(r"Verdict: `(\w+)`(?: at `(.+?)`)?", notebook.cells[-1].source)
    text = printed(notebook)
    assert stated and [words for words in FINDS[path.name[:2]] if words not in text] == [], text
    for status, module in stated:
        where = rf"[a-z ]+?( in B)? at {re.escape(module)} " if module else ""
        assert re.search(f"{status}: {where}", text), text


@pytest.fixture(scope="module")
def kernel():
    """One for all, so that the imports and the engines' warm servers are paid for once."""
    manager = KernelManager(client_class="jupyter_client.asynchronous.AsyncKernelClient")
    manager.start_kernel(cwd=FOLDER)
    yield manager
    manager.shutdown_kernel()


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem)
class TestNotebook:
    def test_is_saved_with_its_outputs(self, path):
        notebook = nbformat.read(path, 4)
        check(notebook, path)
        assert path.name in (FOLDER / "README.md").read_text()
        assert str(ROOT) not in json.dumps(notebook)
        assert notebook.cells[-1].source.startswith("## Conclusion")
        assert "WORKBENCH_PLANTED" not in printed(notebook) or "worker-cls" in printed(notebook)

    @pytest.mark.slow
    def test_runs(self, path, kernel):
        notebook = nbformat.read(path, 4)
        notebook.cells.insert(0, nbformat.v4.new_code_cell("%reset -f"))
        client = NotebookClient(notebook, kernel, timeout=1800)
        client.execute()
        client.kc.stop_channels()
        check(notebook, path)
