"""torch.compile and CUDA graphs in vLLM: a side's settings for them, and its compiled modules.

Nothing can be recorded inside a CUDA graph. Compiled code is recorded by its matmuls.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any
from unittest.mock import patch

from torch import nn

from workbench.config.settings import COMPILED, OFF, Config

_WHOLE_MODEL = (1, "1", "STOCK_TORCH_COMPILE")  # this mode compiles the root's hooks too
_NO_GRAPHS = (0, "NONE", "none")


def _given(arguments: Mapping[str, Any]) -> dict[str, Any]:
    given = arguments.get("compilation_config") or {}
    return dict(given) if isinstance(given, dict) else {"mode": given}


def spelled(config: Config) -> Config:
    """The same side, with `compile=` and `cuda_graphs=` written as vLLM's own arguments."""
    if config.compile is None and config.cuda_graphs:
        return config
    arguments, args = config.engine_arguments(), dict[str, Any](config.args)
    compilation = _given(arguments)
    if config.compile == OFF and not config.cuda_graphs:
        args["enforce_eager"] = True
    else:
        compilation |= {} if config.cuda_graphs else {"cudagraph_mode": "NONE"}
        compilation |= {"mode": 0} if config.compile == OFF else {}
        is_named = config.compiles and config.compile != COMPILED
        compilation |= {"backend": config.compile} if is_named else {}
        args |= {"compilation_config": compilation} if compilation else {}
    return config.replace(args=args, compile=None, cuda_graphs=True)


def switches_on(config: Config) -> list[str]:
    """Of the keys `compile` and `cuda_graphs`, those that a side has not switched off."""
    if config.engine_arguments().get("enforce_eager") is True:
        return []
    return ["compile"] * (config.compile != OFF) + ["cuda_graphs"] * config.cuda_graphs


def needed_for_capture(config: Config) -> dict[str, str]:
    compilation, on = _given(config.engine_arguments()), switches_on(config)
    stands_in_the_way = {
        "compile": compilation.get("mode") in _WHOLE_MODEL,
        "cuda_graphs": compilation.get("cudagraph_mode") not in _NO_GRAPHS,
    }
    return {key: OFF for key in on if stands_in_the_way[key]}


def on_standins(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Norms and activations have no stand-ins, so they run as vLLM's torch code."""
    compilation = {"custom_ops": ["none"], **_given(arguments)}
    if compilation.get("backend", "inductor") != "inductor" and compilation.get("mode", 3):
        compilation["mode"] = 2  # from 3, a CPU would go back to inductor
    return compilation


def is_compiled(module: nn.Module) -> bool:
    return vars(module).get("do_not_compile") is False


def backend(model: nn.Module, settings: Any) -> str:
    """What compiles a loaded model. `settings` is vLLM's compilation config."""
    compiles = settings.mode in _WHOLE_MODEL or any(map(is_compiled, model.modules()))
    return (settings.backend or "inductor") if compiles else OFF


def run_eagerly(model: nn.Module, undo: ExitStack) -> None:
    for module in filter(is_compiled, list(model.modules())):
        undo.enter_context(patch.object(module, "do_not_compile", True))
