"""Tiny models of each family, their GGUF files, and the builds that run them."""

from __future__ import annotations

import importlib.util
import logging
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

from benchmarks.tiny import byte_tokenizer, tiny_model
from workbench.checkpoint.skeleton import quiet_transformers

ENGINES = Path(__file__).parents[2] / ".engines"
NEWEST = ENGINES / "llama.cpp"
_CONVERTER = ENGINES / "llama.cpp-8224" / "bin" / "convert_hf_to_gguf.py"
# K-quants need rows in multiples of 256.
_SHAPE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 2}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_GEMMA = {"query_pre_attn_scalar": 64, "sliding_window": 16}
FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {
        "max_position_embeddings": 16384,
        "rope_parameters": {
            **{"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0},
            **{"high_freq_factor": 4.0, "original_max_position_embeddings": 8192},
        },
    },
    "mistral": {"sliding_window": 0},
    "mixtral": {},
    "qwen2": {"head_dim": None, "max_window_layers": 1},
    "qwen3": {"rope_parameters": {**_YARN, "rope_theta": 1e6}},
    "qwen3_moe": {"moe_intermediate_size": 256, "norm_topk_prob": True},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 5.0},
    "gemma3_text": {**_GEMMA, "num_hidden_layers": 6},
    "phi3": {"head_dim": None, "original_max_position_embeddings": 1024},
    "ministral3": {
        "rope_parameters": {
            **{**_YARN, "rope_theta": 1e6, "beta_fast": 32.0, "beta_slow": 1.0},
            **{"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1},
        }
    },
    "gpt_oss": {
        "sliding_window": 16,
        "rope_parameters": {**_YARN, "rope_theta": 1.5e5, "truncate": True},
    },
}


def build(number: int | None = None) -> Path:
    return NEWEST if number is None else ENGINES / f"llama.cpp-{number}"


def on_vulkan() -> str:
    """The pairs that put every layer on lavapipe, which runs the real shaders on a CPU."""
    (driver,) = NEWEST.glob("share/vulkan/icd.d/lvp_icd*.json")
    return f"env.VK_DRIVER_FILES={driver},env.GGML_VK_VISIBLE_DEVICES=0,arg.gpu_layers=99"


def tiny(family: str) -> Any:
    return tiny_model(family, **{**_SHAPE, **FAMILIES.get(family, {})})


def original(family: str, folder: Path) -> Path:
    model = tiny(family)
    if getattr(model.config, "sliding_window", None) == 0:
        model.config.sliding_window = None
    return saved(model, folder)


def saved(model: Any, folder: Path) -> Path:
    with quiet_transformers():
        model.bfloat16().save_pretrained(folder)
        byte_tokenizer().save_pretrained(folder)
    return folder


@cache
def _converter() -> Any:
    spec = importlib.util.spec_from_file_location("convert_hf_to_gguf", _CONVERTER)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _set_byte_vocabulary(model: Any) -> None:
    writer = model.gguf_writer
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(byte_tokenizer().convert_ids_to_tokens([*range(256)]))
    writer.add_token_merges(["a never"])  # it needs one
    writer.add_add_bos_token(False)


def convert(folder: Path, kind: str = "f16", *flags: str, own_vocabulary: bool = False) -> Path:
    """By llama.cpp's own script. It knows only published tokenizers, so that of a tiny model is
    written here.
    """
    script, file = _converter(), folder.with_name(f"{folder.name}-{kind}.gguf")
    write = script.TextModel.prepare_metadata

    def with_bytes(model: Any, vocab_only: bool) -> None:
        own = model._set_vocab_gpt2  # it would look for SentencePiece first
        model.set_vocab = own if own_vocabulary else lambda: _set_byte_vocabulary(model)
        write(model, vocab_only)

    words = ["", str(folder), "--outfile", str(file), "--outtype", kind, *flags]
    words += ["--model-name", "tiny"]  # by some names, llama.cpp looks for special tokens
    with (
        patch.object(sys, "argv", words),
        patch.object(script.TextModel, "prepare_metadata", with_bytes),
        patch.object(script.TextModel, "get_vocab_base_pre", lambda *_: "smollm"),
        patch.object(logging, "basicConfig"),
        patch.object(logging.Logger, "warning"),
    ):
        script.main()
    return file


def quantize(file: Path, kind: str, *flags: str) -> Path:
    out = file.with_name(f"{file.stem}-{kind}{'-kept' * bool(flags)}.gguf")
    program = NEWEST / "bin" / "llama-quantize"
    subprocess.run([program, *flags, file, out, kind, "1"], check=True, capture_output=True)
    return out
