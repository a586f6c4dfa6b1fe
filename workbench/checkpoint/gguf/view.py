"""A folder that makes a GGUF file look like any checkpoint: links to the file, a config.json, and
its header, which takes the `gguf` library seconds to read. It is kept beside the trace cache.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from workbench import __version__
from workbench.base.files import cache_home, read_json, reporting_full_disk, sampled_digest, stamp
from workbench.checkpoint.architecture import GGUF_ONLY
from workbench.checkpoint.gguf.config import MetadataError, config_of, unread_config
from workbench.checkpoint.gguf.header import Header, Info, parts_of, read_header
from workbench.checkpoint.gguf.tensors import GgufTensors, Names
from workbench.formats import ggml

HEADER = "gguf.json"
END_TOKEN = "tokenizer.ggml.eos_token_id"
_TOKENS = "tokens.json"
Json = Mapping[str, Any]


def is_view(folder: Path) -> bool:
    return (folder / HEADER).is_file() and bool(files_in(folder))


def files_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("model-*.gguf"))


def tensors_in(folder: Path) -> GgufTensors:
    stored = read_json(folder / HEADER)
    tensors = {name: Info(*info) for name, info in stored["tensors"].items()}
    header = Header(stored["metadata"], stored["lengths"], tensors)
    is_nested = "text_config" in read_json(folder / "config.json")
    return GgufTensors(Names(header, "model" + ".language_model" * is_nested), files_in(folder))


class Spelling:
    """It puts token ids into words. To split a text into tokens is left to llama.cpp."""

    def __init__(self, folder: Path) -> None:
        from tokenizers import decoders

        metadata = read_json(folder / HEADER)["metadata"]
        self._tokens = read_json(folder / _TOKENS)["tokens"]
        self.eos_token_id = metadata.get(END_TOKEN)
        pieces = decoders.Sequence([decoders.Replace("\u2581", " "), decoders.ByteFallback()])
        in_bytes = metadata.get("tokenizer.ggml.model") == "gpt2"
        self._decoder = decoders.ByteLevel() if in_bytes else pieces

    def decode(self, token_ids: list[int]) -> str:
        known = range(len(self._tokens))
        return self._decoder.decode(
            [self._tokens[n] if n in known else f"<{n}>" for n in token_ids]
        )


def view_of(path: Path) -> Path:
    paths = [part.resolve() for part in parts_of(path)]

    def fill(folder: Path) -> None:
        header = read_header(parts_of(path))
        tensors = GgufTensors(Names(header), paths)
        try:
            config = config_of(header, tensors.stored)
        except MetadataError:  # `check` says why, and llama.cpp whether it can do without
            config = unread_config(header)
        kinds = sorted({info.type for info in header.tensors.values()} - {*ggml.FLOAT_TYPES})
        is_known = not config["model_type"].startswith(GGUF_ONLY)
        if kinds or not is_known:
            config["quantization_config"] = ggml.settings(kinds, sampled_digest(paths), is_known)
        (folder / _TOKENS).write_text(json.dumps({"tokens": header.tokens}))
        _write(folder, paths, asdict(replace(header, tokens=[])), config)

    return _kept([[str(part), stamp(part)] for part in paths], fill)


def in_the_form_of(folder: Path, original: Json) -> Path:
    """The converter keeps only the language model of an image-text model, and files Mistral under
    Llama. Beside such an original, the file gets its type and its modules' names.
    """
    own = read_json(folder / "config.json")
    text = original.get("text_config")
    inner = text if isinstance(text, dict) else original
    kinds = (own["model_type"], inner.get("model_type"))
    if kinds == ("llama", "mistral"):
        own |= {"model_type": "mistral", "sliding_window": None}
    elif inner is original or kinds[0] != kinds[1]:
        return folder
    if inner is not original:
        outer = {key: own.pop(key) for key in ["quantization_config"] if key in own}
        outer["tie_word_embeddings"] = own["tie_word_embeddings"]
        own = {**original, "quantization_config": None, **outer, "text_config": own}
        own = {key: value for key, value in own.items() if value is not None}
    paths = [file.resolve() for file in files_in(folder)]

    def fill(new: Path) -> None:
        shutil.copy(folder / _TOKENS, new)
        _write(new, paths, read_json(folder / HEADER), own)

    return _kept([folder.name, own], fill)


def with_metadata(folder: Path, changes: Json) -> dict[str, Any]:
    """The config, if some of the architecture's own keys had other values."""
    config, tensors = read_json(folder / "config.json"), tensors_in(folder)
    if not changes or config["model_type"].startswith(GGUF_ONLY):
        return config
    header = tensors.header
    changed = {f"{header.architecture}.{key}": value for key, value in changes.items()}
    own = config_of(replace(header, metadata=header.metadata | changed), tensors.stored)
    config.get("text_config", config)["rope_parameters"] = own["rope_parameters"]
    return config


def _write(folder: Path, paths: list[Path], header: Json, config: Json) -> None:
    for number, path in enumerate(paths, 1):
        (folder / f"model-{number:05d}-of-{len(paths):05d}.gguf").symlink_to(path)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / HEADER).write_text(json.dumps(header))


def _kept(key: object, fill: Callable[[Path], None]) -> Path:
    code = [stamp(source) for source in sorted(Path(__file__).parent.glob("*.py"))]
    name = hashlib.sha256(json.dumps([key, __version__, code]).encode()).hexdigest()[:32]
    folder = cache_home() / "gguf" / name
    if not folder.is_dir():
        with reporting_full_disk(folder):
            folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            for old in folder.parent.glob("[!.]*"):
                if not all(file.exists() for file in files_in(old)):
                    shutil.rmtree(old, ignore_errors=True)
            draft = Path(tempfile.mkdtemp(prefix=".", dir=folder.parent))
        try:
            fill(draft)
            with suppress(OSError):  # another process was quicker
                os.rename(draft, folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder
