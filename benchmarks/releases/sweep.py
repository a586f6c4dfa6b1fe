"""Look for real bugs: `python -m benchmarks.releases.sweep [RELEASE ...]`.

It prints how far each release's logits are from the installed one's, for every variant that both
can run. What differs is a candidate for bugs.yml, once the two releases' sources show why.
"""

from __future__ import annotations

import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from benchmarks.releases.runs import SAME_LOGITS, Run, distance, perform
from benchmarks.releases.variants import VARIANTS

RELEASES = ("4.38.1", "4.40.2", "4.42.1", "4.42.4", "4.44.2", "4.46.3", "4.49.0", "4.51.1")
RELEASES += ("4.53.3", "4.55.4", "4.57.6", "5.1.0")


def main() -> None:
    for release in sys.argv[1:] or RELEASES:
        runs = [Run(release, name, how) for name in VARIANTS for how in ("eager", "sdpa")]
        with tempfile.TemporaryDirectory() as folder:
            perform(runs, Path(folder), traced=False)
            for run in runs:
                with suppress(Exception):  # one of the two cannot run it
                    error = distance(run, Path(folder))
                    word = "same" if error <= SAME_LOGITS else "differs"
                    print(word, release, run.variant, run.attention, f"{error:.1e}", flush=True)


if __name__ == "__main__":
    main()
