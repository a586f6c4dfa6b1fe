"""Understand what the user passed as a side, and check it before any model is loaded."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torch import nn

from workbench.base.errors import UsageError
from workbench.base.files import PathLike, read_json
from workbench.checkpoint.adapter import find_adapter, is_adapter_folder, is_hub_adapter
from workbench.checkpoint.architecture import outline
from workbench.checkpoint.gguf.view import in_the_form_of
from workbench.checkpoint.locate import (
    Checkpoint,
    at_hand,
    find,
    hub_options,
)
from workbench.checkpoint.skeleton import model_classes
from workbench.checkpoint.wrapped import wraps
from workbench.config.engines import DEFAULT, GGUF_ENGINE, PASTED
from workbench.config.rollouts import is_rollouts
from workbench.config.settings import COMPILED, Config
from workbench.engines.compiling import is_compiled
from workbench.engines.locations import engine_python
from workbench.engines.registry import create_engine
from workbench.engines.replacement import from_checkpoint
from workbench.engines.spec import spec_of, specs
from workbench.engines.tokens import hub_tokenizer, load_tokenizer, tokenizer_in
from workbench.engines.torch_model import Replacements, TorchModel
from workbench.formats.registry import stored_layout
from workbench.recorder.facts import loaded_from, model_config
from workbench.recorder.tokenizers import Tokenizer
from workbench.runner.process import interpreter
from workbench.runner.session import LiveSession, Session, WorkerSession
from workbench.trace.reader import Trace
from workbench.trace.schema import ROOT


@dataclass(frozen=True)
class Side:
    """A configuration to load, a live module, or a saved trace."""

    config: Config
    module: nn.Module | None = None
    trace: Trace | None = None
    tokenizer: Tokenizer | str | None = None
    is_reference: bool = False  # our own float32 model, which needs no judging
    compiled: nn.Module | None = None  # torch.compile's wrapper around `module`
    checkpoint: Checkpoint | None = None  # `read_sides` finds it, and nothing else looks again
    file: Path | None = None  # the rollouts that `trace` was made from

    @property
    def is_config(self) -> bool:
        return self.module is None and self.trace is None

    @property
    def is_server(self) -> bool:
        """A saved trace of a server is none: no address is taken from a trace."""
        return self.is_config and self.config.endpoint is not None

    @property
    def can_be_watched(self) -> bool:
        """Whether it can run again, with its operations listed."""
        return self.trace is None and spec_of(self.config).transformers_modules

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
        assert self.checkpoint is not None
        stored = read_json(self.checkpoint.folder / "config.json") | self.config.engine_arguments()
        total, layers = outline(stored)["layers"], self.config.layers
        if layers and isinstance(total, int) and layers > total:
            raise UsageError(f"layers={layers}, but the model has {total}. Ask for fewer.")
        return outline(stored, layers)

    def session(self, title: str, replacements: Replacements = from_checkpoint) -> Session:
        if self.module is not None:
            assert not isinstance(self.tokenizer, str)
            parts = (self.checkpoint, self.module, self.tokenizer, replacements, self.compiled)
            return LiveSession(TorchModel(self.config, *parts), title)
        assert self.checkpoint is not None
        if self.is_server:  # it loads nothing, so it needs no process of its own
            return LiveSession(create_engine(self.config, self.checkpoint, self.tokenizer), title)
        return WorkerSession(self.config, self.checkpoint, title, self.tokenizer)


SideLike = Side | Config | Trace | nn.Module | str | os.PathLike[str]
TokenizerLike = Tokenizer | str | os.PathLike[str] | None


def _names_a_gguf(text: str) -> bool:
    return text.lower().endswith(".gguf") and os.path.isfile(os.path.expanduser(text))


def _read(side: object) -> Side:
    if isinstance(side, Side):
        return side
    if isinstance(side, (str, os.PathLike)) and _names_a_gguf(os.fspath(side)):
        return Side(Config(model=os.fspath(side)))
    if is_rollouts(side):
        raise UsageError(f"{side} is not a trace. If it holds rollouts, audit it with its model.")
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
        compiled = side if "_orig_mod" in side._modules else None
        config = Config(compile=COMPILED if is_compiled(side) else None)
        return Side(config, module=_unwrapped(side), compiled=compiled)
    raise UsageError(
        f"A side cannot be a {type(side).__name__}. Pass pairs such as 'dtype=fp16', a Config, "
        "a trace or its path, or a torch module."
    )


def _unwrapped(module: nn.Module) -> nn.Module:
    """Hooks belong on the model inside torch.compile's, PEFT's or GPTQModel's wrapper."""
    if "_orig_mod" not in module._modules and hasattr(type(module), "active_peft_config"):
        peft: Any = module
        settings = peft.active_peft_config
        if settings.is_prompt_learning or getattr(settings, "alora_invocation_tokens", None):
            raise UsageError(
                f"This {settings.peft_type.value} adapter acts on the prompt, which capture would "
                "pass by. Only adapters that change layers can be compared."
            )
        if not any(map(wraps, module.modules())):
            raise UsageError(
                "This PEFT model has no adapter left: merge_and_unload() works in place. Merge a "
                "copy, as in copy.deepcopy(model).merge_and_unload()."
            )
        return _unwrapped(peft.get_base_model())
    if hasattr(module, "quantize_config") and "model" in module._modules:
        return module.get_submodule("model")
    return (
        _unwrapped(module.get_submodule("_orig_mod")) if "_orig_mod" in module._modules else module
    )


def read_sides(
    given: Sequence[object], model: PathLike | None = None, tokenizer: TokenizerLike = None
) -> list[Side]:
    """Read each side, find its checkpoint, and give it the shared model and tokenizer."""
    sides = [_read(side) for side in given]
    if model is not None and not isinstance(model, (str, os.PathLike)):
        raise UsageError("model= takes a hub name or a folder. Pass a live module as a side.")
    named = None if model is None else os.fspath(model)
    sides = [side if side.is_config else _with_own_checkpoint(side, named) for side in sides]
    # A name inside a trace is a stranger's word: it is used only if those weights are here.
    names = [named, *(side.config.model for side in sides if side.is_config)]
    names += [s.model_name for s in sides if s.checkpoint or at_hand(s.model_name)]
    shared = next(filter(None, names), None)
    found: dict[object, Checkpoint] = {}  # the hub is asked once for a model that both sides name
    sides = [_configured(side, shared, named, found) if side.is_config else side for side in sides]
    for config in (side.config for side in sides if side.config.conditions):
        if spec_of(config).serving is None:
            raise UsageError(f"{config.engine} has no serving conditions. Leave conditions= out.")
    sides = [_of_the_same_class(side, sides) if side.is_config else side for side in sides]
    chosen = os.fspath(tokenizer) if isinstance(tokenizer, os.PathLike) else tokenizer
    return [replace(side, tokenizer=_tokenizer(side, chosen, shared, named)) for side in sides]


def _of_the_same_class(side: Side, sides: list[Side]) -> Side:
    """Beside a trace of an image-text model's language model alone, load the same class."""
    if side.checkpoint and side.checkpoint.is_gguf:
        return _in_the_original_form(side, side.checkpoint, sides)
    roots = [s.trace.modules[ROOT].type for s in sides if s.trace and ROOT in s.trace.modules]
    assert side.checkpoint is not None
    stored = read_json(side.checkpoint.folder / "config.json") if roots else {}
    if not ("vision_config" in stored and spec_of(side.config).transformers_modules):
        return side
    whole, alone = model_classes(str(stored.get("model_type")))
    if whole in (None, alone) or alone not in roots:
        return side
    args = {"architectures": [alone], **side.config.args}
    return replace(side, config=side.config.replace(args=args))


def _in_the_original_form(side: Side, own: Checkpoint, sides: list[Side]) -> Side:
    others = [s.checkpoint for s in sides if s.checkpoint and not s.checkpoint.is_gguf]
    if not others:
        return side
    folder = in_the_form_of(own.folder, read_json(others[0].folder / "config.json"))
    return replace(side, checkpoint=replace(own, folder=folder))


def _with_own_checkpoint(side: Side, named: str | None) -> Side:
    """Of a live module or a trace: the checkpoint that it came from, if that is here unchanged."""
    side = replace(side, config=side.config.replace(model=named)) if named else side
    if side.module is not None:
        return replace(side, checkpoint=loaded_from(side.module) or at_hand(side.config.model))
    assert side.trace is not None
    model = side.trace.manifest.model
    candidates = [at_hand(side.config.model, model.revision)]
    if model.checkpoint_digest is not None:
        candidates += [at_hand(model.name, model.revision)]
    fits = (c for c in candidates if c and model.checkpoint_digest in (None, c.digest()))
    return replace(side, checkpoint=next(fits, None))


def _configured(
    side: Side, shared: str | None, named: str | None, found: dict[object, Checkpoint]
) -> Side:
    # A paste names the model as its author's machine had it: MODEL has the last word.
    config = side.config
    config = config.replace(model=named if named and config.pasted else config.model or shared)
    if config.model is None:
        raise UsageError(f"No model is named for '{config}'. Give one, or add model=NAME.")
    config, checkpoint = _located(config, found)
    config = _with_its_engine(config, checkpoint)
    _require_adapter(config)
    if config.compiles and not spec_of(config).compiles:
        raise UsageError(f"engine={config.engine} takes no compile=. Leave it out of this side.")
    config = spec_of(config).checked(config)
    interpreter(config)
    return replace(side, config=config, checkpoint=checkpoint)


def _located(config: Config, found: dict[object, Checkpoint]) -> tuple[Config, Checkpoint]:
    """An adapter that is named as the model runs on the base that it names."""
    name, hub = str(config.model), hub_options(config)
    key = (name, *hub.values())
    try:
        if config.lora or not is_adapter_folder(name):
            found[key] = found.get(key) or find(config)
            return config, found[key]
    except UsageError:
        if config.lora or not is_hub_adapter(name, hub["token"]):
            raise
    base = find_adapter(name, hub["token"]).base
    try:
        return _located(config.replace(model=base or "?", lora=name), found)
    except UsageError:
        raise UsageError(
            f"The adapter {name} has the base model {base!r}, which cannot be found. Name both, as "
            f"in model=BASE,lora={name}."
        ) from None


def _require_adapter(config: Config) -> None:
    if config.lora is None:
        return
    if not spec_of(config).applies_adapters:
        able = " or ".join(f"engine={n}" for n, spec in specs().items() if spec.applies_adapters)
        raise UsageError(
            f"engine={config.engine} takes no lora=. Use {able}, or merge the adapter into the "
            "model and name that."
        )
    find_adapter(config.lora, hub_options(config)["token"])


def _with_its_engine(config: Config, checkpoint: Checkpoint) -> Config:
    """An engine with no quantised kernels of its own hands over to one that is installed."""
    if checkpoint.is_gguf and config.engine not in (DEFAULT, GGUF_ENGINE):
        raise UsageError(
            f"{config.model} is a GGUF file, which only engine={GGUF_ENGINE} runs here. For "
            f"{config.engine}, name the checkpoint that it was converted from."
        )
    if checkpoint.is_gguf:
        return config.replace(engine=GGUF_ENGINE)
    if config.engine == GGUF_ENGINE or config.build:
        raise UsageError(f"{GGUF_ENGINE} runs GGUF files, and {config.model} is none. Name one.")
    other = spec_of(config).quantised_by
    is_chosen = config.python or config.transformers or config.tp > 1
    if other is None or (config.kernel is None and is_chosen):
        return config
    layout = stored_layout(checkpoint.folder)
    if layout is None:
        return config.replace(engine=other) if config.kernel else config
    declared = "quantization_config" in read_json(checkpoint.folder / "config.json")
    if config.kernel is None and declared and layout.package and find_spec(layout.package):
        return config
    own = [layout.package] if layout.package in specs() else []
    engine = next(filter(engine_python, [*own, PASTED]), next(iter(own), None))
    if engine is None and layout.package is None:
        raise UsageError(
            f"transformers cannot load {layout.format} weights, and vLLM is not installed. "
            "Run `make engines`, or add engine=vllm,python=PATH."
        )
    return config.replace(engine=engine or config.engine)


def _tokenizer(
    side: Side, chosen: Tokenizer | str | None, shared: str | None, named: str | None
) -> Tokenizer | str | None:
    """A worker loads its own. A live module needs one in this process."""
    tokenizer = side.tokenizer if chosen is None else chosen
    if side.module is None:
        return tokenizer
    if isinstance(tokenizer, str):
        loaded = load_tokenizer(tokenizer)
        if loaded is None:
            raise UsageError(f"Cannot load a tokenizer from {tokenizer!r}. Check the name.")
        return loaded
    if tokenizer is not None:
        return tokenizer
    checkpoint = side.checkpoint or at_hand(shared)
    if checkpoint is None:
        return load_tokenizer(named)
    # Loading a hub model does not fetch its tokenizer. A name from a trace is never fetched.
    found = tokenizer_in(checkpoint.folder)
    if found is None and checkpoint.revision and side.checkpoint:
        return hub_tokenizer(checkpoint.name, checkpoint.revision)
    return found
