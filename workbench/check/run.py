"""Run every check on one checkpoint."""

from __future__ import annotations

import os
from dataclasses import replace
from pathlib import Path

from workbench.base.errors import UsageError, one_line
from workbench.base.files import PathLike
from workbench.base.privacy import Scrubber
from workbench.check.fit import check_fit
from workbench.check.gguf import check_gguf
from workbench.check.gptq import check_quantiser
from workbench.check.inventory import take_inventory
from workbench.check.kv_cache import check_kv_cache
from workbench.check.packed import check_packed
from workbench.check.report import SEVERITIES, CheckFinding, CheckReport
from workbench.check.settings import check_settings
from workbench.check.tensors import check_tensors
from workbench.checkpoint.locate import (
    find,
    gguf_named,
    hub_revision,
    weight_files,
)
from workbench.config.settings import Config
from workbench.engines.spec import spec_of


def check(model: PathLike | None, config: Config | str | None = None) -> CheckReport:
    """Look for damage in a checkpoint and, given a `config`, for what that cannot take."""
    if isinstance(config, str):
        config = Config.parse(config)
    if not isinstance(config, (Config, type(None))):
        raise UsageError("config must be a Config or its text, such as 'kernel=marlin,tp=2'.")
    side = config or Config()
    # A pasted command often names a path on another machine, so there the argument decides.
    name = (model or side.model) if side.pasted else (side.model or model)
    if not isinstance(name, (str, os.PathLike)):
        raise UsageError("check reads a checkpoint's files. Give its folder or its hub name.")
    name = os.fspath(name)
    if gguf_named(name):
        return _report(name, side, *check_gguf(find(side.replace(model=name)).folder))
    inventory, found = take_inventory(_fetch(name, side))
    found += [
        *check_settings(inventory),
        *check_tensors(inventory, side.dtype),
        *check_packed(inventory, experts_are_linears=not spec_of(side).transformers_modules),
        *check_quantiser(inventory.declared, spec_of(side).any_kernel),
        *check_kv_cache(inventory),
        *(check_fit(inventory, config) if config else ()),
    ]
    return _report(name, side, len(inventory.files.entries), found)


def _report(name: str, side: Config, tensors: int, found: list[CheckFinding]) -> CheckReport:
    scrub = Scrubber(side.pairs()).text
    found.sort(key=lambda finding: SEVERITIES.index(finding.severity))
    findings = dict.fromkeys(replace(f, message=scrub(f.message)) for f in found)
    return CheckReport(scrub(name), tensors, tuple(findings))


def _fetch(name: str, config: Config) -> Path:
    from huggingface_hub import snapshot_download

    token = config.args.get("token") or config.env.get("HF_TOKEN")
    folder = find(config.replace(model=name)).folder
    if Path(name).expanduser().is_dir():
        return folder
    try:
        # Some repositories hold the weights twice, so the usual names are tried first.
        for weights in ("model*.safetensors", "*.safetensors"):
            snapshot_download(
                name,
                revision=hub_revision(folder),
                token=token,
                allow_patterns=["*.json", weights],
                ignore_patterns=["*/*"],
            )
            if any(folder.glob("*.safetensors")):
                break
    except Exception as error:
        if not (weight_files(folder) and all(map(Path.exists, weight_files(folder)))):
            raise UsageError(
                f"Cannot download {name!r} ({one_line(error, 120)}). "
                "Check your connection and disk, or name a folder."
            ) from None
    return folder
