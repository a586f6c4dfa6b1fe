"""The cure for a faithful quantisation that costs too much: a few modules left dense.

The search runs on the reference. Its set then runs in the side's own engine, where that can take
another module in place of one of its own, and is otherwise labelled as an emulation.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from workbench.base.errors import UsageError
from workbench.base.text import count, listing
from workbench.checkpoint.lazy import tiles
from workbench.checkpoint.weights import stored_tensors
from workbench.engines.spec import fused_with, spec_of, specs
from workbench.engines.task import Task
from workbench.explain.investigation import Investigation
from workbench.metrics import tolerances as t
from workbench.metrics.align import Alignment
from workbench.metrics.findings import Code, other_side
from workbench.metrics.harm import measure_harm
from workbench.runner.progress import progress_bar
from workbench.search import keep_lists
from workbench.search.blend import Blend
from workbench.search.passages import Split, recorded, split, within
from workbench.search.quantised import Quantised, quantised_copy
from workbench.search.selection import Selection, Selector
from workbench.search.trials import Drop, Fused, KeptDense, Trial

# By default: this many modules or one in twenty, but never more than one in three.
_USUAL, _OF_MANY, _OF_FEW = 12, 20, 3
_LARGER = (2, 4)  # times the set that fell short
_MOST_EMULATED = 1024  # tokens


def keep_dense_for(case: Investigation) -> KeepDense | None:
    """None unless the format's own cost is all that is wrong, and is worth reducing."""
    harm, findings = case.seen.harm, case.evidence.findings
    if harm is None or harm.nonfinite or harm.kl < t.WORTH_REDUCING:
        return None
    try:
        quantised = quantised_copy(case)
    except UsageError:
        return None
    is_all_the_format = all(finding.code is Code.FORMAT_TOO_COARSE for finding in findings)
    return KeepDense(case, quantised) if is_all_the_format else None


class KeepDense:
    def __init__(self, case: Investigation, quantised: Quantised) -> None:
        self.case, self.quantised, self.name = case, quantised, quantised.side
        self.side, self.trace = case.sides[self.name], case.seen.traces[self.name]
        self.reference = quantised.reference

    @property
    def _original(self) -> Path | None:
        return self.reference.folders[other_side(self.name)]

    def why_emulated(self) -> str | None:
        config, side = self.side.config, self.name.upper()
        if self.side.trace is not None:
            return f"{side} is a saved trace"
        if not (spec_of(config).transformers_modules or spec_of(config).keep_list):
            return f"{config.engine} cannot swap a module"
        if config.tp > 1:
            return f"{side} is split over ranks"
        if self.quantised.dense.folded:
            return "the quantiser folded factors into the neighbours of these modules"
        if self.side.module is None and self._original is None:
            return "the dense model has no checkpoint for a worker to read"
        return None

    def loads(self) -> int:
        return int(self.side.module is None and self.why_emulated() is None)

    def search(self, may_load: bool, most: int | None = None) -> tuple[Trial, int]:
        """The best set found, after it was run, and the model loads that this took."""
        modules = self.quantised.modules
        usual = min(max(_USUAL, len(modules) // _OF_MANY), math.ceil(len(modules) / _OF_FEW))
        engine = specs().get(self.trace.manifest.effective.get("engine", ""))
        fuses = engine.fuses if engine else ()
        units = list(dict.fromkeys(fused_with(m, fuses, modules) for m in modules))
        blend, prompts = Blend(self.quantised, self.case.device), split(self.case, self.trace)
        with progress_bar("Modules to leave dense") as progress:
            selector = Selector(blend, blend.batches(prompts.searched), units)
            selection = selector.select(most or max(usual, *map(len, units)), progress)
            progress("testing", 0, 1)
            names = [name for name in modules if name in selection.kept]
            emulated = self.why_emulated() or self._why_not_loaded(names, may_load)
            kept = self._emulate(blend, selection, prompts, self._described(names), emulated)
        del blend, selector  # the engine may need their memory
        shown = listing(selection.kept, 3) or "none"
        change = f"leave {len(names)} of {count(len(modules), 'quantised module')} dense: {shown}"
        recipe = keep_lists.as_python(kept.dynamic, kept.ignore)
        if engine and engine.keep_list and (folder := self.reference.folders[self.name]):
            recipe, kept = engine.keep_list(folder, names), replace(kept, fused=())
        trial = Trial(change, False, None, recipe=recipe, side=self.name, kept=kept)
        trial = trial if emulated else self._run(trial, kept, prompts)
        cured = bool(trial.kept and not trial.error and trial.kept.leaves(t.KEPT_SHARE))
        return replace(trial, cured=cured), 0 if emulated else self.loads()

    def _why_not_loaded(self, names: Sequence[str], may_load: bool) -> str | None:
        if not names:
            return "no set was small enough"
        if self.side.module is not None:
            return None
        if not may_load:
            return "the budget allowed no model load"
        stored = all(map(self._is_as_stored, names))
        return None if stored else "the live dense model is no longer its checkpoint"

    def _is_as_stored(self, module: str) -> bool:
        """A worker reads the dense module from the checkpoint, and not from a live model."""
        sources, other = self.reference.sources, other_side(self.name)
        files, live = sources.files[other], sources.live.get(other)
        if live is None:
            return True
        parts = stored_tensors(self.reference.skeleton.get_submodule(module))
        for name in filter(live.has, (f"{module}.{part}" for part in parts)):
            for rows in tiles(sources.shapes[name]):
                own = live.read(name, rows).cpu()
                if not (files.has(name) and torch.equal(files.read(name, rows).to(own), own)):
                    return False
        return True

    def _described(self, names: Sequence[str]) -> KeptDense:
        quantised, model, fused = self.quantised, self.reference.skeleton, []
        for spec in specs().values():
            parts = (fused_with(name, spec.fuses, quantised.modules) for name in names)
            more = tuple(dict.fromkeys(n for part in parts for n in part if n not in names))
            fused += [Fused(spec.name, more, quantised.extra_bytes(more))] if more else []
        return KeptDense(
            tuple(names),
            quantised.extra_bytes(names),
            quantised.stored_bytes,
            keep_lists.dynamic_rules(names, model),
            keep_lists.ignore_list(names, model),
            tuple(fused),
        )

    def _emulate(
        self, blend: Blend, selection: Selection, prompts: Split, kept: KeptDense, why: str | None
    ) -> KeptDense:
        """All that the engine will not measure."""
        every, size = set(blend.modules), len(kept.modules)
        both = [every, every - set(kept.modules)]
        if why:
            own = recorded(self.trace)
            before, after = blend.kl(blend.batches(within(own, _MOST_EMULATED)), both)
            kept = replace(kept, own=Drop(before, after, len(own), True), why_emulated=why)
        if not prompts.unseen:
            return kept
        unseen = blend.batches(prompts.unseen)
        before, after = blend.kl(unseen, both)
        drop = Drop(before, after, len(prompts.unseen), True)
        sizes = [n * size for n in _LARGER if 0 < n * size < len(every)]
        sizes = [] if drop.leaves(t.KEPT_SHARE) else sizes
        larger = blend.kl(unseen, [set(selection.runners_up[n - size :]) for n in sizes])
        built_in = not prompts.held_out
        return replace(kept, unseen=drop, built_in=built_in, larger=tuple(zip(sizes, larger)))

    def _dense_modules(
        self, task: Task, dtype: torch.dtype, attention: str, device: torch.device
    ) -> nn.Module:
        dense = self.quantised.dense
        return self.reference.model(
            self.name, dtype, attention, device, weights=dense, exact=True
        ).model

    def _run(self, trial: Trial, kept: KeptDense, prompts: Split) -> Trial:
        seen, manifest = self.case.seen, self.trace.manifest
        task = replace(
            Task.following(manifest),
            level="logits",
            replace=list(kept.modules),
            reference=str(self._original),
        )
        with self.side.session("cure", self._dense_modules) as session:
            after = session.run(task)
        if after.failed:
            return replace(trial, error=after.manifest.outcome.error)
        traces = {**seen.traces, self.name: after}
        alignment = Alignment(traces["a"], traces["b"])
        harm, by_token = measure_harm(alignment)
        assert seen.harm is not None
        kl = math.inf if harm is None or harm.nonfinite else harm.kl
        kept = replace(kept, own=Drop(seen.harm.kl, kl, len(manifest.sequences), False))
        if prompts.held_out:
            before, left = (
                float(np.nanmean(values[[token.prompt in prompts.held_out for token in a.tokens]]))
                for a, values in ((seen.alignment, seen.kl), (alignment, by_token))
            )
            kept = replace(kept, unseen=Drop(before, left, len(prompts.held_out), False))
        texts = tuple(sequence.text for sequence in after.manifest.sequences)
        return replace(trial, harm=harm, texts=texts, kept=kept)
