"""The gptqmodel engine. Its kernels come from its own registry, and none stands in for another."""

from __future__ import annotations

import os
import re
import tempfile
from pathlib import Path
from typing import Any

import torch

from workbench.base.errors import UsageError, one_line, suggest
from workbench.base.text import listing
from workbench.checkpoint.locate import Checkpoint, download
from workbench.checkpoint.skeleton import empty_model, stored_generation_config
from workbench.checkpoint.weights import CheckpointWeights
from workbench.engines.devices import require_device
from workbench.engines.memory import gpu_bytes, require_memory
from workbench.engines.task import LOADING, Progress
from workbench.engines.transformers.engine import TransformersEngine
from workbench.formats.gptq import Scheme, read_scheme
from workbench.formats.registry import is_quantised

_ALIASES = {"marlin": "gptq_marlin", "exllama": "gptq_exllama_v2"}


def _import_gptqmodel() -> Any:
    # With fewer than two workers it crashes on a small machine. Hooks don't fire in compiled code.
    os.environ.setdefault("GPTQMODEL_CPU_WORKERS", str(min(8, max(2, (os.cpu_count() or 2) // 2))))
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    try:
        import gptqmodel
    except ModuleNotFoundError as error:
        if error.name != "gptqmodel":
            raise
        raise RuntimeError(
            "gptqmodel is not installed. Run `make engines`, or name its interpreter with python=."
        ) from None
    return gptqmodel


def _registry() -> dict[str, Any]:
    """Each GPTQ backend of the installed version, with its class."""
    from gptqmodel.utils.importer import iter_quant_linear_kernels

    return {
        backend.value: kernel
        for kernel in iter_quant_linear_kernels()
        if "gptq" in [method.value for method in kernel.SUPPORTS_METHODS]
        for backend in kernel.SUPPORTS_BACKENDS
    }


def _obstacle(kernel: Any, scheme: Scheme, device: str, dtype: Any) -> str | None:
    """Why a kernel cannot run this checkpoint here. The device is asked first, since the kernel's
    own validation may start compiling it.
    """
    from gptqmodel.models._const import DEVICE

    devices = [supported.value for supported in kernel.SUPPORTS_DEVICES]
    if device not in devices and "all" not in devices:
        return f"it runs on {listing(devices)}, and the device here is {device}"
    fits, error = kernel.validate(
        bits=scheme.bits,
        group_size=scheme.group_size,
        desc_act=scheme.desc_act,
        sym=scheme.sym,
        pack_dtype=torch.int32,
        dtype=dtype,
        device=DEVICE(device),
    )
    return None if fits else one_line(error, 200)


class GptqModelEngine(TransformersEngine):
    def load(self, progress: Progress, work: int = 0) -> None:
        config = self.config
        progress(LOADING, 0, 1)
        gptqmodel = _import_gptqmodel()
        if config.tp > 1:
            raise RuntimeError("gptqmodel has no tensor parallelism. Use engine=vllm.")
        if not getattr(self.model_config, "quantization_config", None):
            if config.kernel:
                raise RuntimeError(f"kernel={config.kernel} needs a quantised checkpoint.")
            return super().load(progress, work)
        require_device(config.device)
        folder = self.folder
        download(Checkpoint(self.name, folder), self.hub.get("token"))
        require_memory(config, folder, self.depth, gpu_bytes(config), work)
        dtype = None if config.dtype == "auto" else getattr(torch, config.dtype)
        placement = self._placement() or {"device": "cpu"}
        if str(placement.get("device_map")).startswith("cuda"):
            placement = {"device": placement["device_map"]}
        backend, kernel = self._kernel(
            folder, "cpu" if placement.get("device") == "cpu" else "cuda", dtype
        )
        with tempfile.TemporaryDirectory() as scratch:
            self.wrapper = gptqmodel.GPTQModel.load(
                str(self._with_our_config(folder, Path(scratch))),
                backend=backend,
                dtype=dtype or "auto",
                trust_remote_code=self.hub["trust_remote_code"],
                **({"attn_implementation": config.attention} if config.attention else {}),
                **placement,
                **self.arguments,
            )
        self.model = self.wrapper.model
        self._require_attention()
        self._require(kernel, dtype)
        self._take_stock()
        # Its loader rewrites these, to settings that the checkpoint's author never chose.
        self.model.generation_config = stored_generation_config(folder, self.model_config)

    def _take_stock(self) -> None:
        """Its loader does not say which weights it found no tensor for, or left unread."""
        skeleton = empty_model(self.model_config, trust_remote_code=self.config.trusts_code)
        files = CheckpointWeights(self.folder, skeleton)
        if files.files.entries:
            self.missing = tuple(n for n, _ in skeleton.named_parameters() if not files.has(n))
            # Older quantisers give every linear a bias of zeros, and older models store tables.
            tables = {name.rpartition(".")[2] for name, _ in skeleton.named_buffers()}
            unread = (name for name in files.unread() if name.rpartition(".")[2] not in tables)
            spared = getattr(skeleton, "_keys_to_ignore_on_load_unexpected", None) or ()
            unread = (name for name in unread if not any(re.search(rule, name) for rule in spared))
            self.note_unread(name for name in unread if bool(files.files.read(name).any()))

    def _with_our_config(self, folder: Path, scratch: Path) -> Path:
        """Its loader reads the config by itself, so `layers=` has to reach it through a file."""
        if not (self.config.layers or self.config.args):
            return folder
        for file in folder.iterdir():
            if file.name != "config.json":
                (scratch / file.name).symlink_to(file.resolve())
        self.model_config.save_pretrained(scratch)
        return scratch

    def _kernel(self, folder: Path, device: str, dtype: object) -> tuple[str, Any]:
        asked, scheme = self.config.kernel, read_scheme(folder)
        if asked in (None, "auto") or scheme is None:
            return asked or "auto", None
        registry = _registry()
        names = (_ALIASES.get(asked, asked), f"gptq_{asked}")
        name = next((name for name in names if name in registry), None)
        if name is None:
            raise UsageError(f"Unknown kernel {asked!r}. {suggest(asked, [*_ALIASES, *registry])}")
        reason = _obstacle(registry[name], scheme, device, dtype)
        if reason:
            able = [n for n, k in registry.items() if not _obstacle(k, scheme, device, dtype)]
            raise RuntimeError(
                f"kernel={asked} cannot run: {reason}. "
                f"Kernels that can: {listing(able, 12) or 'none'}."
            )
        return name, registry[name]

    def _require(self, kernel: Any, dtype: Any) -> None:
        packed = [module for module in self.model.modules() if is_quantised(module)]
        others = {type(m).__name__ for m in packed if kernel and not isinstance(m, kernel)}
        if others:
            raise RuntimeError(
                f"kernel={self.config.kernel} was asked for, and gptqmodel chose {listing(others)}."
            )
        ran = next(p.dtype for p in self.model.parameters() if p.is_floating_point())
        if dtype not in (None, ran):
            raise RuntimeError(
                f"dtype={self.config.dtype} was asked for, and gptqmodel chose {ran}."
            )
