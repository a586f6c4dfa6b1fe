"""From a model's name to a folder on this machine."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from workbench.base.errors import UsageError
from workbench.base.files import read_json, sampled_digest
from workbench.checkpoint.gguf import view
from workbench.checkpoint.gguf.header import is_gguf, parts_of
from workbench.checkpoint.gguf.ollama import PREFIX, ollama_file
from workbench.config.settings import Config

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_OPTIONS = ("revision", "token", "cache_dir", "subfolder")


@dataclass(frozen=True)
class Checkpoint:
    """A model, found once. The run, the trace cache and the replay all read this one folder."""

    name: str
    folder: Path  # holds config.json; a hub model's weights may be still to come

    @property
    def revision(self) -> str | None:
        return hub_revision(self.folder)

    @property
    def has_weights(self) -> bool:
        return bool(weight_files(self.folder))

    @property
    def is_gguf(self) -> bool:
        return view.is_view(self.folder)

    def digest(self) -> str | None:
        return checkpoint_digest(self.folder) if self.has_weights else None


def find(config: Config) -> Checkpoint:
    """The checkpoint that a configuration names. Of a hub model, only config.json is fetched."""
    if "gguf_file" in config.args:
        raise UsageError("Name a GGUF file itself as the model, as in model=m.Q4_K_M.gguf.")
    if file := gguf_named(str(config.model)):
        return Checkpoint(str(config.model), view.view_of(file))
    return Checkpoint(str(config.model), _find_folder(str(config.model), hub_options(config)))


def hub_options(config: Config) -> dict[str, str | None]:
    hub = {key: config.args.get(key, "").strip('"') or None for key in _HUB_OPTIONS}
    hub["token"] = hub["token"] or config.env.get("HF_TOKEN")
    return hub


def at_hand(name: str | None, revision: str | None = None) -> Checkpoint | None:
    """The model if its weights are here already. Never touches the network."""
    folder = folder_at_hand(name, revision)
    return Checkpoint(name, folder) if name and folder else None


def gguf_named(name: str) -> Path | None:
    """A GGUF file, a folder whose only weights are one GGUF model, or a model of Ollama's."""
    path = Path(name).expanduser()
    if path.is_dir():
        files = [] if weight_files(path) else path.glob("*.[gG][gG][uU][fF]")
        models = sorted({parts_of(file)[0] for file in files})
        if len(models) > 1:
            raise UsageError(f"{name} holds {len(models)} GGUF models. Name the file of one.")
        return next(iter(models), None)
    if path.exists():
        return path if is_gguf(path) else None
    file = ollama_file(name) if ":" in name else None
    if file is None and name.startswith(PREFIX):
        raise UsageError(f"Ollama's store has no {name}. See `ollama list`, or set OLLAMA_MODELS.")
    return file


def _find_folder(name: str, hub: dict[str, Any]) -> Path:
    from huggingface_hub import errors, hf_hub_download

    path = Path(name).expanduser() / (hub["subfolder"] or "")
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise UsageError(f"{name} has no config.json. Name the folder that holds the model.")
        return path
    if re.search(r"[-_.]gguf(:\w+)?$", name, re.IGNORECASE):
        raise UsageError(f"There is no GGUF file {name!r} here. Download one, and give its path.")
    if path.exists():
        raise UsageError(f"{name} is a file. Name the folder that holds the model.")
    if not HUB_NAME.fullmatch(name):
        raise UsageError(f"There is no model folder {name!r}. Check the path, or give a hub name.")
    try:
        return Path(hf_hub_download(name, "config.json", **hub)).parent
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


def download(checkpoint: Checkpoint, token: str | None = None) -> None:
    """Fill a hub model's folder with its safetensors, settings and tokenizer."""
    from huggingface_hub import snapshot_download

    if checkpoint.revision and not Path(checkpoint.name).is_dir():
        wanted = ["*.json", "*.safetensors", "*.model", "*.txt", "*.jinja"]
        revision = checkpoint.revision
        snapshot_download(checkpoint.name, revision=revision, token=token, allow_patterns=wanted)


def folder_at_hand(name: str | None, revision: str | None = None) -> Path | None:
    """The model's folder if its weights are here already. Never touches the network."""
    if not name:
        return None
    try:
        folder = Path(name).expanduser()
        if file := gguf_named(name):
            return view.view_of(file)
        if not folder.is_dir():
            from huggingface_hub import try_to_load_from_cache

            cached = try_to_load_from_cache(name, "config.json", revision=revision)
            if not isinstance(cached, str):
                return None
            folder = Path(cached).parent
        return folder if (folder / "config.json").is_file() and weight_files(folder) else None
    except (
        ValueError,
        OSError,
        RuntimeError,
        ImportError,
        UsageError,
    ):  # no such path, name or hub
        return None


def hub_revision(folder: Path) -> str | None:
    """The commit, from its place in the hub's cache: `models--NAME/snapshots/COMMIT`."""
    snapshots = (p for p in (folder, *folder.parents) if p.parent.name == "snapshots")
    return next((p.name for p in snapshots if p.parents[1].name.startswith("models--")), None)


def weight_files(folder: Path) -> list[Path]:
    """The files that a loader would read. A listed shard may be absent."""
    if view.is_view(folder):
        return view.files_in(folder)
    for index in sorted(folder.glob("model*.safetensors.index.json")):
        names = set(read_json(index).get("weight_map", {}).values())
        return [folder / Path(name).name for name in sorted(names)]
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    return sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def checkpoint_digest(folder: Path) -> str:
    return sampled_digest(filter(Path.exists, weight_files(folder)))
