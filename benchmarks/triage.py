"""Time the README's triage command on SmolLM2 in fp16, with the trace cache off.

    python -m benchmarks.triage [REVISION] [--rounds N] [--overlay FOLDER]

With a git revision, that is checked out in a temporary folder, and the two take turns. An
overlay goes ahead on its path: a7ddd71 starts no vLLM after 0.33, which is in .engines/vllm-0.33.
"""

from __future__ import annotations

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from huggingface_hub import snapshot_download

from workbench.engines.locations import FOLDER_VARIABLE

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = f"vllm serve {MODEL} --dtype half"  # its 9 heads do not split over the README's 2 ranks
ROOT = Path(__file__).parents[1]
OURS = "this tree"


def checked_out(revision: str, folder: Path) -> Path:
    archive = ["git", "archive", "--end-of-options", revision, "workbench"]
    found = subprocess.run(archive, cwd=ROOT, stdout=subprocess.PIPE, check=False)
    if found.returncode:
        sys.exit(f"Cannot check out {revision!r}.")
    folder.mkdir()
    subprocess.run(["tar", "-x", "-C", str(folder)], input=found.stdout, check=True)
    return folder


def seconds(tree: Path, report: Path, overlay: Path | None) -> float:
    """A run that does not end in `agree` did other work, so its time would mean nothing."""
    variables = {FOLDER_VARIABLE: str(ROOT / ".engines"), **os.environ}
    paths = os.pathsep.join(str(path.absolute()) for path in (tree, overlay) if path)
    variables |= {"PYTHONPATH": paths, "WORKBENCH_CACHE": "off"}
    command = [sys.executable, "-m", "workbench", "triage", COMMAND, "--html", str(report)]
    # The search for a failing input takes as long as it is given.
    command += ["--minutes", "0"] * (tree / "workbench" / "search" / "inputs").is_dir()
    start = time.perf_counter()
    ended = subprocess.run(
        command, cwd=tree, env=variables, capture_output=True, text=True, check=False
    )
    if ended.returncode:
        sys.exit(
            f"In {tree} it ended with status {ended.returncode}.\n{ended.stdout}{ended.stderr}"
        )
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description="Time the README's triage command.")
    parser.add_argument("revision", nargs="?", help="a git revision to time beside this tree")
    parser.add_argument("--rounds", type=int, choices=range(1, 10), default=1, metavar="N")
    parser.add_argument("--overlay", type=Path, metavar="FOLDER", help="packages for that revision")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trees = {OURS: ROOT}
        if options.revision:
            trees[options.revision] = checked_out(options.revision, Path(folder) / "tree")
        # Neither the download nor the compilation of our sources is timed.
        snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
        packages = [str(tree / "workbench") for tree in trees.values()]
        subprocess.run([sys.executable, "-m", "compileall", "-q", *packages], check=True)
        times: dict[str, list[float]] = {name: [] for name in trees}
        for _ in range(options.rounds):
            for name, tree in trees.items():
                overlay = None if name == OURS else options.overlay
                times[name].append(seconds(tree, Path(folder) / "report.html", overlay))
    print("| Triage of SmolLM2 in fp16 | Median | Range | This tree takes |\n|---|---|---|---|")
    for name, own in times.items():
        median, ours = statistics.median(own), statistics.median(times[OURS])
        print(
            f"| {name} | {median:.0f} s | {min(own):.0f} to {max(own):.0f} | {ours / median:.2f} |"
        )


if __name__ == "__main__":
    main()
