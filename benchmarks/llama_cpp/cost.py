"""Time a full capture of SmolLM2's prefill in llama.cpp, against the same request unrecorded.

Both go to one running llama-server, in turns. Recording ends when every node is logged. The
whole capture also has the run without hooks, and writes the trace.
"""

from __future__ import annotations

import statistics
import tempfile
from pathlib import Path
from timeit import repeat, timeit

from huggingface_hub import snapshot_download

from benchmarks.llama_cpp.files import NEWEST, convert, quantize
from benchmarks.models import TRAINED
from workbench.engines.common.serving import Asked
from workbench.engines.llama_cpp import requests
from workbench.engines.llama_cpp.server import Server
from workbench.engines.task import Task
from workbench.runner.sides import read_sides

IDS, ROUNDS = [100 + 37 * n for n in range(256)], 5


def smollm2_file(folder: Path, kind: str = "f16") -> Path:
    stored = snapshot_download(TRAINED["smollm2"], allow_patterns=["*.json", "model.safetensors"])
    (link := folder / "smollm2").unlink(missing_ok=True)
    link.symlink_to(stored)
    return convert(link, kind, own_vocabulary=True)


def seconds(server: Server, is_recorded: bool) -> float:
    group, forced = requests.Group([Asked(0, IDS)]), [()] if is_recorded else None
    return timeit(lambda: requests.run(server, group, 1, forced), number=1)


def whole_capture(file: Path) -> float:
    (side,) = read_sides([f"build={NEWEST},arg.ctx_size=1024,arg.threads=1"], file)
    with side.session("capture") as session:
        return statistics.median(repeat(lambda: session.run(Task([IDS], 1)), repeat=3, number=1))


def main() -> None:
    print(f"| {len(IDS)} tokens | Bare | Recording (target 2) | Whole capture |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as home:
        dense = smollm2_file(Path(home))
        for kind, file in (("F16", dense), ("Q4_K_M", quantize(dense, "Q4_K_M"))):
            flags = ["--model", str(file), "--ctx-size", "1024", "--threads", "1"]
            server = Server(
                NEWEST / "bin" / "llama-server", flags, Path(tempfile.mkdtemp(dir=home))
            )
            try:
                rounds = [[seconds(server, on) for on in (False, True)] for _ in range(ROUNDS)]
            finally:
                server.stop()
            bare, recorded = map(statistics.median, zip(*rounds))
            whole = whole_capture(file)
            print(f"| {kind} | {bare:.2f} s | {recorded / bare:.2f} | {whole / bare:.2f} |")


if __name__ == "__main__":
    main()
