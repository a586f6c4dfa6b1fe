"""Find the GGUF file of a model that Ollama has pulled, by the name that `ollama list` shows."""

from __future__ import annotations

import os
import re
from pathlib import Path

from workbench.base.errors import UsageError
from workbench.base.files import read_json

PREFIX = "ollama:"
_NAME = re.compile(r"(?:(?:(\w[\w.-]*)/)?(\w[\w.-]*)/)?(\w[\w.-]*)(?::(\w[\w.-]*))?")
_STORES = ("~/.ollama/models", "/usr/share/ollama/.ollama/models")  # a user's, and the service's
_LAYER = "application/vnd.ollama.image."


def ollama_file(name: str) -> Path | None:
    found = _NAME.fullmatch(name.removeprefix(PREFIX))
    if found is None:
        return None
    host, owner, model, tag = found.groups()
    wanted = [owner or "library", model, tag or "latest"]
    chosen = os.environ.get("OLLAMA_MODELS")
    for store in (Path(store).expanduser() for store in ([chosen] if chosen else _STORES)):
        for manifest in sorted(store.glob(f"manifests/{host or '*'}/*/*/*")):
            if [part.lower() for part in manifest.parts[-3:]] == [w.lower() for w in wanted]:
                return _weights(name, store, manifest)
    return None


def _weights(name: str, store: Path, manifest: Path) -> Path:
    listed = read_json(manifest).get("layers") or ()
    layers = {str(one.get("mediaType")): str(one.get("digest")) for one in listed}
    if _LAYER + "adapter" in layers:
        raise UsageError(f"Ollama runs {name} with an adapter, which is not applied here.")
    digest = re.fullmatch(r"sha256:([0-9a-f]{64})", layers.get(_LAYER + "model", ""))
    file = store / "blobs" / f"sha256-{digest[1]}" if digest else None
    if file is None or not file.is_file():
        raise UsageError(f"Ollama lists {name}, and has no GGUF file of it. Pull it again.")
    return file
