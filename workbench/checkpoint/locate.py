"""From a model's name to a folder on this machine."""

from __future__ import annotations

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from workbench.base.errors import UsageError, one_line

_DIGEST_SAMPLES = 64
_SAMPLE_BYTES = 4096


def find_folder(name: str, revision: str | None = None, token: str | None = None) -> Path:
    """The folder with the model's config.json. For a hub model, only that file is fetched."""
    from huggingface_hub import errors, hf_hub_download

    path = Path(name).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise UsageError(f"{name} has no config.json. Name the folder that holds the model.")
        return path
    if path.exists():
        raise UsageError(f"{name} is a file. Name the folder that holds the model.")
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UsageError(f"There is no model folder {name!r}. Check the path, or give a hub name.")
    try:
        return Path(hf_hub_download(name, "config.json", revision=revision, token=token)).parent
    except errors.GatedRepoError:
        raise UsageError(
            f"The model {name!r} is gated. Accept its terms at huggingface.co/{name}, "
            "then run `hf auth login`."
        ) from None
    except Exception as error:
        raise UsageError(
            f"Cannot find the model {name!r} as a folder or on the hub ({type(error).__name__}). "
            "Check the name and your connection; for a private or gated one, run `hf auth login`."
        ) from None


def download(name: str, revision: str | None = None, token: str | None = None) -> Path:
    """The model's folder, with its safetensors, settings and tokenizer in it."""
    from huggingface_hub import snapshot_download

    if Path(name).is_dir():
        return Path(name)
    wanted = ["*.json", "*.safetensors", "*.model", "*.txt", "*.jinja"]
    return Path(snapshot_download(name, revision=revision, token=token, allow_patterns=wanted))


def folder_at_hand(name: str | None, revision: str | None = None) -> Path | None:
    """The model's folder if its weights are here already. Never touches the network."""
    from huggingface_hub import try_to_load_from_cache

    if not name:
        return None
    try:
        folder = Path(name).expanduser()
        if not folder.is_dir():
            cached = try_to_load_from_cache(name, "config.json", revision=revision)
            if not isinstance(cached, str):
                return None
            folder = Path(cached).parent
        return folder if (folder / "config.json").is_file() and weight_files(folder) else None
    except (ValueError, OSError, RuntimeError):  # not a possible path or hub name
        return None


def hub_revision(folder: Path) -> str | None:
    return folder.name if folder.parent.name == "snapshots" else None


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path} ({one_line(error)}). Download it again.") from None
    if not isinstance(data, dict):
        raise UsageError(f"{path} is not a JSON object. Download it again.")
    return data


def weight_files(folder: Path) -> list[Path]:
    """The files that a loader would read. A listed shard may be absent."""
    for index in sorted(folder.glob("model*.safetensors.index.json")):
        names = set(read_json(index).get("weight_map", {}).values())
        return [folder / Path(name).name for name in sorted(names)]
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def checkpoint_digest(folder: Path) -> str:
    """A digest of evenly spaced samples of the weight files."""
    digest = hashlib.sha256()
    for path in filter(Path.exists, weight_files(folder)):
        size = path.stat().st_size
        digest.update(str(size).encode())
        with path.open("rb") as file:
            for sample in range(_DIGEST_SAMPLES):
                file.seek(size * sample // _DIGEST_SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
