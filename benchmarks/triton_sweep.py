"""Audit vLLM's Triton kernels over the shapes and options where bugs live: `make triton-sweep`.

Each case is a tiny random model in real vLLM, with its kernels under Triton's interpreter, on a
ragged batch that is prefilled in chunks. A healthy run must agree, and in a dense one the planted
faults of `family_faults` must be named. Whatever else happens is our false alarm or vLLM's bug.
"""

from __future__ import annotations

import argparse
import json
import tempfile
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks import families, formats
from benchmarks.family_models import family_model, write_checkpoint
from benchmarks.family_runner import OWN

_RAGGED = [35, 17, 16, 1]  # on both sides of a tile of 16, and of 32 rows
_TRITON = {"attention": "triton_attn"}
_BLOCKS = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128}


@dataclass(frozen=True)
class Case:
    name: str
    family: str
    config: dict[str, Any]
    side: dict[str, str] = field(default_factory=dict)
    lengths: list[int] = field(default_factory=lambda: _RAGGED)
    quantise: Callable[[Any, Path], None] | None = None

    def write(self, home: Path) -> None:
        home.mkdir(parents=True, exist_ok=True)
        (home / OWN).write_text(json.dumps({"side": self.side, "lengths": self.lengths}))
        if self.quantise is None:
            write_checkpoint(self.family, home / "model", **self.config)
        else:
            self.quantise(family_model(self.family, **self.config), home / "model")


def _attention() -> Iterator[Case]:
    for size, dtype in zip((32, 48, 80, 96, 128, 256), ("bf16", "fp16") * 3):
        side = _TRITON | {"dtype": dtype}
        yield Case(f"head-{size}-{dtype}", "qwen3", {"head_dim": size}, side)
    for heads, shared in ((4, 4), (4, 1), (6, 2), (7, 1), (20, 1)):
        config = {"head_dim": 32, "num_attention_heads": heads, "num_key_value_heads": shared}
        yield Case(f"heads-{heads}-on-{shared}", "qwen3", config, _TRITON)
    for window in (2, 15, 16, 17, 33):
        config = {"head_dim": 32, "sliding_window": window}
        yield Case(f"window-{window}", "gemma2", config, _TRITON)
    for cap in (0.5, 5.0):
        config = {"head_dim": 32, "attn_logit_softcapping": cap}
        yield Case(f"soft-cap-{cap}", "gemma2", config, _TRITON)
    for window in (5, 16):
        yield Case(
            f"sinks-window-{window}", "gpt_oss", {"head_dim": 64, "sliding_window": window}, _TRITON
        )
    for heads in (4, 6):
        yield Case(f"alibi-{heads}", "bloom", {"hidden_size": 32 * heads, "n_head": heads}, _TRITON)
    others = {"arg.block_size": "48", "kv_cache_dtype": "fp8", "dtype": "fp32"}
    for key, value in others.items():
        name = f"{key.removeprefix('arg.')}-{value}"
        yield Case(name, "qwen3", {"head_dim": 64}, _TRITON | {key: value})
    yield Case("long-decode", "qwen3", {"head_dim": 32}, _TRITON | {"dtype": "fp16"}, [300])


def _experts() -> Iterator[Case]:
    shapes = ((2, 1), (3, 3), (7, 2), (33, 4), (64, 8))
    for (experts, chosen), dtype in zip(shapes, ("bf16", "fp16") * 3):
        config = {"num_experts": experts, "num_experts_per_tok": chosen}
        yield Case(f"experts-{chosen}-of-{experts}", "qwen3_moe", config, {"dtype": dtype}, [17, 1])
    for width, inner in ((72, 24), (200, 136)):
        config = {"hidden_size": width, "moe_intermediate_size": inner, "head_dim": 32}
        yield Case(f"experts-{width}-by-{inner}", "qwen3_moe", config, {"dtype": "fp16"})
    for dtype in ("bf16", "fp16"):
        config = {"hidden_size": 128, "moe_intermediate_size": 128}
        side = {"dtype": dtype}
        yield Case(f"experts-int4-{dtype}", "qwen3_moe", config, side, quantise=formats.write_w4a16)


def _block_fp8() -> Iterator[Case]:
    for (family, width), dtype in product((("qwen3", 384), ("qwen3_moe", 256)), ("bf16", "fp16")):
        config = _BLOCKS | {"hidden_size": width, "head_dim": 64}
        name = f"block-fp8-{family}-{dtype}"
        yield Case(name, family, config, {"dtype": dtype}, quantise=formats.write_block_fp8)


def _delta_net() -> Iterator[Case]:
    for keys, values, dtype in ((16, 16, "fp16"), (32, 64, "bf16"), (128, 128, "bf16")):
        config = {"linear_key_head_dim": keys, "linear_value_head_dim": values}
        name = f"delta-net-{keys}-by-{values}"
        yield Case(name, "qwen3_next", config, {"dtype": dtype}, [70, 64, 3])
    whole = {"arg.enable_chunked_prefill": "false", "arg.max_model_len": "256", "dtype": "fp16"}
    yield Case("delta-net-three-chunks", "qwen3_next", {}, whole, [130])


CASES = {c.name: c for kind in (_attention, _experts, _block_fp8, _delta_net) for c in kind()}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="the start of a case's name")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="for checkpoints and traces")
    given = parser.parse_args()
    names = [name for name in CASES if name.startswith(tuple(given.names or [""]))]
    passed = 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = given.keep or Path(scratch)
        for name in names:
            CASES[name].write(folder / name)
        families.capture(names, folder)
        for found in families.judge(names, folder):
            passed += found.passes
            reasons = (f"\n    {textwrap.shorten(reason, 400)}" for reason in found.reasons)
            print(f"{found.family:<28} {found.healthy or '-'}{''.join(reasons)}", flush=True)
    print(f"\n{passed} of {len(names)} pass, under Triton's interpreter.")
    return int(passed < len(names) or not names)


if __name__ == "__main__":
    raise SystemExit(main())
