"""Sweep families, block types, caches, back ends and builds. Nothing is planted, so whatever does
not agree is a false alarm or a real difference. Arguments pick the cases whose names hold them.
"""

from __future__ import annotations

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from pathlib import Path

import workbench as wb
from benchmarks.llama_cpp.files import ENGINES, FAMILIES, convert, on_vulkan, original, quantize

TYPES = (
    *("Q2_K", "Q3_K_M", "Q4_0", "Q4_1", "Q4_K_M", "Q5_0", "Q5_1", "Q5_K_M", "Q6_K", "Q8_0"),
    *("IQ3_S", "IQ4_NL", "IQ4_XS", "BF16"),
)
CACHES = ("bf16", "q8_0", "q5_1", "q4_0")
# One prompt on each side of the 32 rows from which BLAS takes over, and past the windows.
ASK = {"prompts": [[*range(40, 52)], [7 * n % 251 + 3 for n in range(48)]], "new_tokens": 4}
USUAL = "arg.ctx_size=1024,arg.threads=1,batch=1"
_HOME = tempfile.TemporaryDirectory()


@cache
def folder_of(family: str) -> Path:
    return original(family, Path(_HOME.name) / family)


@cache
def file_of(family: str, kind: str = "F16") -> Path:
    return convert(folder_of(family)) if kind == "F16" else quantize(file_of(family), kind)


def against_original(family: str, kind: str = "F16", pairs: str = "") -> wb.Result:
    side = f"model={file_of(family, kind)},{USUAL},{pairs}"
    return wb.compare(f"model={folder_of(family)},dtype=fp32", side, **ASK)


def audited(family: str, kind: str = "F16", pairs: str = "") -> wb.Result:
    return wb.audit(f"model={file_of(family, kind)},{USUAL},{pairs}", **ASK)


def cases() -> Iterator[tuple[str, Callable[[], wb.Result]]]:
    for family, kind in product(FAMILIES, ("F16", "Q4_K_M")):
        yield f"family {family} {kind}", partial(against_original, family, kind)
    for kind, family in product(TYPES, ("llama", "qwen3_moe")):
        yield f"type {kind} {family}", partial(audited, family, kind)
    for family in FAMILIES:
        yield f"attention {family} off", partial(audited, family, "Q8_0", "arg.flash_attn=off")
    for kind, family in product(CACHES, ("llama", "qwen2", "gpt_oss")):
        pairs = f"arg.flash_attn=on,kv_cache_dtype={kind}"
        yield f"cache {kind} {family}", partial(audited, family, "Q8_0", pairs)
    for family, (kind, flash) in product(FAMILIES, (("F16", "off"), ("Q4_K_M", "on"))):
        pairs = f"{on_vulkan()},arg.flash_attn={flash}"
        yield f"vulkan {family} {kind} {flash}", partial(audited, family, kind, pairs)
    for home, family in product(sorted(ENGINES.glob("llama.cpp-*")), FAMILIES):
        yield (
            f"build {home.name} {family}",
            partial(against_original, family, "Q8_0", f"build={home}"),
        )


def main(words: list[str]) -> None:
    counts: Counter[tuple[str, str]] = Counter()
    for name, run in cases():
        if all(word in name for word in words):
            began, result = time.monotonic(), run()
            status = result.verdict.status
            counts[name.split()[0], status] += 1
            said = "" if status == "agree" else result.verdict.summary
            print(f"{name}: {status} ({time.monotonic() - began:.0f} s) {said}", flush=True)
    for (group, status), number in sorted(counts.items()):
        print(group, status, number)


if __name__ == "__main__":
    main(sys.argv[1:])
