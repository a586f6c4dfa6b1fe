"""Capture many checkpoints with one import of vLLM. It runs in vLLM's environment.

Given a dtype and folders that each hold a `model`, it forks once for each, and leaves there
`healthy.zip`, a trace for each fault, `planted.json` and `log`. Given nothing, it lists families.
"""

from __future__ import annotations

import gc
import importlib
import json
import multiprocessing
import os
import sys
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.family_faults import FAULTS
from workbench.base.files import read_json
from workbench.checkpoint.locate import Checkpoint
from workbench.config.settings import Config
from workbench.engines.registry import create_engine
from workbench.engines.task import Task
from workbench.engines.vllm import warm
from workbench.metrics.question import quantisation
from workbench.runner.session import LiveSession

OWN = "own.cfg"  # JSON: pairs to add to the `side`, and other `lengths` of prompts
_LENGTHS, _STEPS = [24, 7], (37, 11, 53, 29)
_SERVED = [["batching", "chunked_prefill"]]
_NEW_TOKENS = 3
_CACHE_BYTES = 2**24
_SECONDS = 180  # for one family
_IMPORTS = (
    "compressed_tensors",
    "workbench.engines.vllm.worker",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.tokenization_auto",
    "transformers.integrations.mistral.tokenizer",
)


def _shared_families() -> list[str]:
    """The types of causal LM whose class vLLM's registry names, without those that wrap another."""
    from transformers import CONFIG_MAPPING
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from vllm import ModelRegistry

    return sorted(
        family
        for family, architecture in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.items()
        if architecture in ModelRegistry.get_supported_archs()
        and CONFIG_MAPPING[family].model_type == family
        and "text_config" not in CONFIG_MAPPING[family].sub_configs
    )


def _capture(engine: Any, folder: Path, lengths: list[int]) -> None:
    prompts: list[Any] = [
        [3 + step * n % 241 for n in range(size)] for step, size in zip(_STEPS, lengths)
    ]
    signatures = {}
    with LiveSession(engine, folder.name) as session:
        healthy = session.run(
            Task(prompts, _NEW_TOKENS, conditions=_SERVED), folder / "healthy.zip"
        )
        if healthy.failed:
            return
        (loaded,) = engine._launch.llm.apply_model(lambda model: model)
        # No hook fires in compiled code, and a quantised weight has no signature.
        is_plain = not (healthy.manifest.detail.compiled or quantisation(healthy))
        for name, plant in FAULTS.items() if is_plain else ():
            with ExitStack() as undo:
                if signature := plant(loaded, undo):
                    signatures[name] = signature
                    loaded.workbench_labels = [f"planted fault: {plant.__name__.replace('_', ' ')}"]
                    session.run(
                        replace(Task.following(healthy.manifest), conditions=_SERVED),
                        folder / f"{name}.zip",
                    )
    (folder / "planted.json").write_text(json.dumps(signatures))


def _work(folder: Path, dtype: str) -> None:
    with (folder / "log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    model = folder / "model"
    own = read_json(folder / OWN) if (folder / OWN).exists() else {}
    # With a prefix cache, a hybrid's prompt is cut only at the ends of long blocks.
    args = {"kv_cache_memory_bytes": _CACHE_BYTES, "enable_prefix_caching": False}
    args["tokenizer_mode"] = "hf"  # some families would demand their makers' files
    config = Config(str(model), "vllm", dtype, device="cpu", compile="off", args=args)
    config = config.changed(own.get("side", {}))
    engine = create_engine(config, Checkpoint(str(model), model), None)
    _capture(engine, folder, own.get("lengths", _LENGTHS))
    os._exit(0)  # vLLM takes longer to shut down than to start


def _prepare() -> None:
    """Do once what each engine would do as it starts."""
    warm.warm_up()
    for name in _IMPORTS:
        importlib.import_module(name)
    gc.freeze()


def main(arguments: list[str]) -> None:
    os.environ["VLLM_CONFIGURE_LOGGING"] = "0"
    if not arguments:
        print(json.dumps(_shared_families()), flush=True)
        return
    dtype, *folders = arguments
    _prepare()
    for folder in folders:
        child = multiprocessing.get_context("fork").Process(
            target=_work, args=(Path(folder), dtype)
        )
        child.start()
        child.join(_SECONDS)
        child.kill()
        print(f"captured {Path(folder).name}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
    os._exit(0)
