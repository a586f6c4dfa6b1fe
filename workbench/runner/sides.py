"""Understand what the user passed as a side, and check it before any model is loaded."""

from __future__ import annotations

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from workbench.base.errors import UsageError
from workbench.checkpoint.architecture import outline
from workbench.checkpoint.gptq import read_scheme
from workbench.checkpoint.locate import find_folder, folder_at_hand, hub_revision, read_json
from workbench.config.settings import Config
from workbench.engines.donor import checkpoint_donor
from workbench.engines.tokens import hub_tokenizer, load_tokenizer, tokenizer_in
from workbench.engines.torch_model import Donor, model_config
from workbench.runner.process import interpreter
from workbench.runner.session import LiveSession, Session, WorkerSession
from workbench.trace.reader import Trace


@dataclass(frozen=True)
class Side:
    """A configuration to load, a live module, or a saved trace."""

    config: Config
    module: nn.Module | None = None
    trace: Trace | None = None
    tokenizer: Any = None
    is_reference: bool = False  # our own float32 model, which needs no judging

    @property
    def model_name(self) -> str | None:
        if self.trace is not None:
            return self.trace.manifest.model.name
        return getattr(self.module, "name_or_path", None) or self.config.model

    def outline(self) -> dict[str, object]:
        if self.trace is not None:
            return outline(self.trace.manifest.model.config)
        if self.module is not None:
            return outline(model_config(self.module))
        stored = read_json(_folder(self.config) / "config.json") | self.config.engine_arguments()
        total, layers = outline(stored)["layers"], self.config.layers
        if layers and isinstance(total, int) and layers > total:
            raise UsageError(f"layers={layers}, but the model has {total}. Ask for fewer.")
        return outline(stored, layers)

    def session(self, title: str, donor: Donor = checkpoint_donor) -> Session:
        if self.module is not None:
            return LiveSession(self.config, title, self.module, self.tokenizer, donor)
        return WorkerSession(self.config, title, self.tokenizer)


def _read(side: Any) -> Side:
    if isinstance(side, Side):
        return side
    if isinstance(side, os.PathLike) or (
        isinstance(side, str) and os.path.isfile(os.path.expanduser(side))
    ):
        side = Trace(side)
    if isinstance(side, Trace):
        return Side(Config(), trace=side)
    if isinstance(side, str):
        side = Config.parse(side)
    if isinstance(side, Config):
        return Side(side)
    if isinstance(side, nn.Module):
        return Side(Config(), module=_unwrapped(side))
    raise UsageError(
        f"A side cannot be a {type(side).__name__}. Pass pairs such as 'dtype=fp16', a Config, "
        "a trace or its path, or a torch module."
    )


def _unwrapped(module: nn.Module) -> nn.Module:
    """Hooks belong on the model inside torch.compile's or GPTQModel's wrapper."""
    if hasattr(module, "quantize_config") and "model" in module._modules:
        return module.get_submodule("model")
    return module._modules.get("_orig_mod") or module


def read_sides(given: list[Any], model: Any = None, tokenizer: Any = None) -> list[Side]:
    """Read each side, and give it the shared model and tokenizer where it has none."""
    sides = [_read(side) for side in given]
    if model is not None and not isinstance(model, (str, os.PathLike)):
        raise UsageError("model= takes a hub name or a folder. Pass a live module as a side.")
    # A name inside a trace is a stranger's word: it is used only if those weights are here.
    names = [s.model_name for s in sides if s.trace is None and s.module is None]
    names += [s.model_name for s in sides if folder_at_hand(s.model_name)]
    shared = os.fspath(model) if model is not None else next(filter(None, names), None)
    if isinstance(tokenizer, (str, os.PathLike)):
        tokenizer = os.fspath(tokenizer)
    return [_completed(side, shared, model is not None, tokenizer) for side in sides]


def _with_its_engine(config: Config) -> Config:
    """transformers has no GPTQ kernels of its own: it would call on gptqmodel too."""
    if config.engine != "transformers":
        return config
    if config.kernel is None and (config.python or config.tp > 1 or find_spec("gptqmodel")):
        return config
    needed = config.kernel or read_scheme(_folder(config))
    return config.replace(engine="gptqmodel") if needed else config


def _folder(config: Config) -> Path:
    token = config.args.get("token") or config.env.get("HF_TOKEN")
    return find_folder(str(config.model), config.args.get("revision"), token)


def _completed(side: Side, shared: str | None, named: bool, tokenizer: Any) -> Side:
    config = side.config
    tokenizer = side.tokenizer if tokenizer is None else tokenizer
    if side.trace is not None or side.module is not None:
        config = config.replace(model=shared) if named else config
    else:
        # A paste names the model as its author's machine had it: MODEL has the last word.
        config = config.replace(model=shared if named and config.pasted else config.model or shared)
        if config.model is None:
            raise UsageError(f"No model is named for '{config}'. Give one, or add model=NAME.")
        config = _with_its_engine(config)
        interpreter(config)
    if side.module is not None and isinstance(tokenizer, str):
        name, tokenizer = tokenizer, load_tokenizer(tokenizer)
        if tokenizer is None:
            raise UsageError(f"Cannot load a tokenizer from {name!r}. Check the name.")
    elif side.module is not None and tokenizer is None:
        tokenizer = _live_tokenizer(side.model_name, shared, named)
    return Side(config, side.module, side.trace, tokenizer)


def _live_tokenizer(own: str | None, shared: str | None, named: bool) -> Any:
    """Loading a hub model does not fetch its tokenizer. A name from a trace is never fetched."""
    for name, may_fetch in ((own, True), (shared, named)):
        folder = folder_at_hand(name)
        if name and folder:
            tokenizer, revision = tokenizer_in(folder), hub_revision(folder)
            if tokenizer is None and revision and may_fetch:
                return hub_tokenizer(name, revision)
            return tokenizer
    return load_tokenizer(shared if named else None)
