"""Run a real engine with planted faults, many to one load."""

from __future__ import annotations

import dataclasses
import json
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import workbench as wb
from benchmarks import sglang_faults
from benchmarks.worker_faults import SWITCH
from workbench.engines.task import Task
from workbench.runner.sides import read_sides

_ROOT = Path(__file__).parents[1]


def with_fault(config: str | wb.Config, switch: Path) -> wb.Config:
    """`config`, with a worker that plants whichever fault the file `switch` names.

    Most faults are hooks, which compiled code does not call. So vLLM runs eagerly, unless `config`
    says that it does not.
    """
    config = wb.Config.parse(config) if isinstance(config, str) else config
    paths, args = [_ROOT, _ROOT / "benchmarks" / "inject"], dict(config.args)
    if config.engine == "vllm":
        paths, args = paths[:1], {**args, "worker_cls": "benchmarks.vllm_worker.Planted"}
        args.setdefault("enforce_eager", True)
    elif config.engine == "sglang":
        paths, args = paths[:1], {"forward_hooks": json.dumps([sglang_faults.HOOK]), **args}
    own = config.env.get("PYTHONPATH")
    env = {
        **config.env,
        "PYTHONPATH": os.pathsep.join([*map(os.path.relpath, paths), *filter(None, [own])]),
        SWITCH: str(switch),
    }
    return config.replace(env=env, args=args)


def planted_traces(
    config: str | wb.Config,
    model: Any,
    follow: wb.Trace,
    faults: Sequence[str],
    level: str = "full",
) -> dict[str, wb.Trace]:
    """A trace for each fault, fed the tokens of `follow`. The name "" plants nothing.

    The settings that load the planting worker are left out of the traces, which carry a label.
    """
    config = wb.Config.parse(config) if isinstance(config, str) else config
    with tempfile.TemporaryDirectory() as folder:
        switch, traces = Path(folder) / "fault", {}
        (side,) = read_sides([with_fault(config, switch)], model)
        own = {*config.pairs(), "arg.enforce_eager"}
        rig = {key for key in side.config.pairs() if key.startswith(("env.", "arg."))} - own
        with side.session("planted") as session:
            for fault in faults:
                switch.write_text(fault)
                task = replace(Task.following(follow.manifest), level=level)
                traces[fault] = trace = session.run(task)
                labels = trace.manifest.labels
                if fault and trace.manifest.outcome.stage == "load":  # no model to carry a label
                    labels = (*labels, f"planted fault: {fault}")
                asked = {k: v for k, v in trace.manifest.requested.items() if k not in rig}
                trace.manifest = dataclasses.replace(trace.manifest, labels=labels, requested=asked)
    return traces


def planted_trace(fault: str, config: str, model: Any, follow: wb.Trace) -> wb.Trace:
    return planted_traces(config, model, follow, [fault])[fault]
