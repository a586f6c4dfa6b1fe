"""Build a transformers model without its weights."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from workbench.base.errors import UsageError
from workbench.base.files import read_json
from workbench.checkpoint.outputs import named_head, without_pooler

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel
    from transformers import PreTrainedConfig as ModelConfig

_LARGEST_BUFFER = 2**17  # elements, of one with three axes


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Our own loads should not fill the user's notebook with advice about them."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.ERROR)
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()


def load_config(folder: Path, trust_remote_code: bool = False) -> ModelConfig:
    from transformers import AutoConfig

    with quiet_transformers():
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def config_from(stated: Mapping[str, Any]) -> ModelConfig:
    from transformers import CONFIG_MAPPING

    with quiet_transformers():
        return CONFIG_MAPPING[stated["model_type"]].from_dict(copy.deepcopy(dict(stated)))


def meta_model(config: Any, trusted: bool = False) -> Any:
    """Only its modules and their shapes. None if transformers cannot build this model."""
    with suppress(Exception), torch.device("meta"):
        config = type(config).from_dict({**config.to_dict(), "quantization_config": None})
        return auto_class(config).from_config(config, trust_remote_code=trusted).eval()
    return None


def unknown_type(folder: Path) -> str | None:
    """A checkpoint's model type, if the installed transformers has no code for it."""
    from transformers import CONFIG_MAPPING

    kind = str(read_json(folder / "config.json").get("model_type"))
    known = kind in CONFIG_MAPPING and not _is_remote(CONFIG_MAPPING[kind])
    return None if known else kind


def _is_remote(kind: type) -> bool:
    return kind.__module__.startswith("transformers_modules")


def stored_generation_config(folder: Path, config: ModelConfig) -> GenerationConfig:
    """As loading the model would set it."""
    from transformers import GenerationConfig

    with quiet_transformers():
        if (folder / "generation_config.json").is_file():
            return GenerationConfig.from_pretrained(folder)
        return GenerationConfig.from_model_config(config)


def model_classes(model_type: str) -> tuple[str | None, str | None]:
    """The names of transformers' image-text class for this type, and of its causal LM."""
    from transformers.models.auto import modeling_auto

    whole = getattr(modeling_auto, "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES", {})  # from 4.46
    return whole.get(model_type), modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(model_type)


def auto_class(config: ModelConfig, root: str | None = None) -> Any:
    """An image-text model is built whole, unless it was saved as its language model alone, or
    `root`, the name of the class that a trace was made with, says that it ran as that.
    """
    import transformers

    if head := named_head(config, root):
        return getattr(transformers, head[0])
    if _is_remote(type(config)) and "AutoModelForImageTextToText" in getattr(
        config, "auto_map", ()
    ):
        return transformers.AutoModelForImageTextToText
    whole, text_only = (
        (None, None) if _is_remote(type(config)) else model_classes(config.model_type)
    )
    named = [root] if root in (whole, text_only) and root else config.architectures or ()
    if whole and text_only not in named:
        return transformers.AutoModelForImageTextToText
    seq2seq = getattr(config, "is_encoder_decoder", False)
    return transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM


def keep_first_layers(config: ModelConfig, layers: int | None) -> None:
    """Cut a config down to its first blocks, in every stack."""
    if layers is None:
        return
    text = getattr(config, "text_config", None) or config
    total = text.num_hidden_layers
    if layers > total:
        raise UsageError(f"layers={layers}, but the model has {total}. Ask for {total} or fewer.")
    for name, value in list(vars(text).items()):
        if "layer" in name and isinstance(value, list) and len(value) == total:
            setattr(text, name, value[:layers])
    for name in ("num_hidden_layers", "num_decoder_layers", "decoder_layers"):
        if getattr(text, name, None):
            setattr(text, name, min(layers, getattr(text, name)))


class _ExpertsOnMeta(TorchFunctionMode):
    """accelerate moves a parameter to the meta device only once it has been allocated. One layer's
    stacked experts can be more than the machine's memory.
    """

    def __torch_function__(
        self, func: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func in (torch.empty, torch.zeros) and args:
            shape = args if isinstance(args[0], int) else args[0]
            if len(shape) == 3 and min(shape) > 1 and math.prod(shape) > _LARGEST_BUFFER:
                kwargs = {**(kwargs or {}), "device": "meta"}
        return func(*args, **kwargs or {})


def empty_model(
    config: ModelConfig,
    attention: str = "eager",
    model_class: type[PreTrainedModel] | None = None,
    root: str | None = None,
    trust_remote_code: bool = False,
    pooler: bool = True,
) -> nn.Module:
    """A dense float32 model with real buffers and parameters on the meta device."""
    from accelerate import init_empty_weights
    from transformers.initialization import no_init_weights

    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    config._experts_implementation = "eager"  # the only one that takes every dtype and device
    options = {"attn_implementation": attention, "dtype": torch.float32}
    with (
        quiet_transformers(),
        torch.random.fork_rng([]),
        init_empty_weights(False),
        no_init_weights(),
        _ExpertsOnMeta(),
    ):
        if model_class is None:
            options["trust_remote_code"] = trust_remote_code
            model = auto_class(config, root).from_config(config, **options)
        else:
            model = model_class._from_config(config, **options)
    return (model if pooler else without_pooler(model)).eval()


def empty_like(model: Any, config: Any) -> nn.Module:
    """Of the same class as another empty model."""
    return empty_model(config, model_class=type(model), pooler=bool(model._modules.get("pooler")))


def empty_copy(model: nn.Module, swaps: Mapping[int, object] | None = None) -> nn.Module:
    """The same for a plain torch module: its classes, less weights, hooks and patched methods.

    `swaps` has, by `id`, what to put in place of objects that it refers to.
    """
    memo: dict[int, Any] = {id(p): nn.Parameter(p.to("meta"), False) for p in model.parameters()}
    memo.update(swaps or {})
    for module in model.modules():
        for hooks in (module._forward_hooks, module._forward_pre_hooks):
            memo[id(hooks)] = type(hooks)()
    empty = copy.deepcopy(model, memo)
    for module in empty.modules():
        vars(module).pop("forward", None)
    return empty.eval()
