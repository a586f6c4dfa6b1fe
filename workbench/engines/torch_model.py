"""Run a task on a torch model that is in this process, whichever engine loaded it."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import nn

from workbench.base.text import dtype_name
from workbench.checkpoint.files import TensorFiles
from workbench.checkpoint.locate import Checkpoint
from workbench.checkpoint.outputs import output_of, require_text_model
from workbench.config.settings import OFF, Config
from workbench.engines import images, tokens
from workbench.engines.compiling import (
    compiled_by,
    eager,
    uncompiled,
    why_not_recorded_compiled,
    without_a_limit,
)
from workbench.engines.generation import Generator
from workbench.engines.interventions import keep_in_fp32, replaced
from workbench.engines.memory import pass_bytes
from workbench.engines.passes import Passes
from workbench.engines.replacement import from_checkpoint
from workbench.engines.scoring import Scoring
from workbench.engines.sizing import fitted
from workbench.engines.stepping import input_device, kv_storage_dtype, restoring_rope
from workbench.engines.task import EVERY_MODULE, Progress, Task
from workbench.engines.unhooked import runs_the_same_under_hooks
from workbench.formats.kv_cache import KvCache, own_cache_dtype, stored_scales
from workbench.formats.registry import is_quantised
from workbench.recorder.environment import describe_environment
from workbench.recorder.facts import (
    describe_model,
    effective_settings,
    main_dtype,
    model_config,
    sketch_model,
    with_adapter,
)
from workbench.recorder.generation import generation_of
from workbench.recorder.modules import describe
from workbench.recorder.sink import Sink
from workbench.recorder.tokenizers import Tokenizer
from workbench.trace.schema import LOGPROBS, TRAINING_MODE, Detail, Model
from workbench.trace.spool import Spool

# Given a task and this model's dtype, attention and device: a reference to borrow modules from.
Replacements = Callable[[Task, torch.dtype, str, torch.device], nn.Module]
FP8_LABEL = "emulation: the fp8 KV cache rounds keys and values in torch; no fp8 kernel ran"


@contextmanager
def borrowed(model: nn.Module) -> Iterator[None]:
    """Evaluation mode for now, and the RoPE tables as they are now afterwards."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        for module, _ in modes:
            module.training = False
        with restoring_rope(model.modules()):
            yield
    finally:
        for module, training in modes:
            module.training = training


def _drops_out(module: nn.Module) -> bool:
    rates = [v for k, v in vars(module).items() if "drop" in k and isinstance(v, float)]
    return any(rates) or (isinstance(module, nn.Dropout) and module.p > 0)


class TorchModel:
    """The engine for a live module, and the base of those that load one."""

    generator = Generator

    def __init__(
        self,
        config: Config,
        checkpoint: Checkpoint | None,
        model: nn.Module | None,
        tokenizer: Tokenizer | None,
        replacements: Replacements = from_checkpoint,
        compiled: nn.Module | None = None,
    ) -> None:
        self.config, self.tokenizer, self.replacements = config, tokenizer, replacements
        self.checkpoint, self.compiled = checkpoint, compiled
        if images.is_processor(tokenizer):
            self.processor, self.tokenizer = tokenizer, images.tokenizer_of(tokenizer)
        self.loaded = model is not None
        self.where: tuple[str | None, int | None] = (None, None)
        if model is not None:
            self.model = model

    def describe(self) -> Model:
        name = getattr(self.model, "name_or_path", None) or self.config.model
        facts = describe_model(name, self.checkpoint, model_config(self.model), self.tokenizer)
        facts = with_adapter(facts, vars(self.model).get("workbench_adapter"))  # an audit's A
        require_text_model(type(self.model))
        generation, output = generation_of(self.model), output_of(self.model)
        return dataclasses.replace(facts, live=True, generation=generation, output=output)

    @cached_property
    def processor(self) -> Any:
        """Loaded at the first image. It uses this side's tokenizer, as the text prompts do."""
        processor = copy.copy(self.load_processor())
        processor.tokenizer = processor.tokenizer if self.tokenizer is None else self.tokenizer
        return processor

    def load_processor(self) -> Any:
        found, hub = self.checkpoint, {"trust_remote_code": self.config.trusts_code}
        # Loading a hub model does not fetch its processor.
        if found and found.revision and not any(found.folder.glob("*processor_config.json")):
            return images.load_processor(found.name, revision=found.revision, **hub)
        return images.load_processor(str(found.folder) if found else None, **hub)

    def load(self, progress: Progress, work: int = 0) -> None:
        """Set `self.model`. `work` is the bytes that a pass will need beside it."""
        raise NotImplementedError

    def run(self, task: Task, spool: Spool, progress: Progress) -> None:
        on_gpu = self.config.device not in ("cpu", "lazy")
        on_gpu = input_device(self.model).type == "cuda" if self.loaded else on_gpu
        spool.note(environment=describe_environment(on_gpu), detail=task.detail())
        facts = self.describe()
        if facts.output != "tokens":
            task = dataclasses.replace(task, new_tokens=0)
        kv_dtype = kv_storage_dtype(self.config.kv_cache_dtype)
        kv_cache = KvCache(kv_dtype, self._kv_scales()) if kv_dtype else None
        processor = self.processor if any(map(images.has, task.prompts)) else None
        sequences = tokens.prepare(task, self.tokenizer, facts.config, processor, facts.output)
        pictured = lru_cache(1)(lambda index: images.inputs(sequences[index].prompt, processor))
        running = self.config
        if self.loaded and (dtype := main_dtype(self.model)).itemsize in (2, 4):
            running = running.replace(dtype=dtype_name(dtype))
        task, labels = fitted(task, running, facts.config, sequences, spool.folder)
        spool.note(model=facts, sequences=sequences, detail=task.detail())
        self.sink = Sink(spool, task.level, task.filters)
        if not self.loaded:
            self.load(progress, pass_bytes(self.config, facts.config, sequences))
            self.loaded = True
            spool.note(model=self.describe())
            if self.config.compiles:
                self.compiled = compiled_by(str(self.config.compile), self.model)
        labels += [*getattr(self.model, "workbench_labels", ()), *([FP8_LABEL] if kv_dtype else [])]
        overrides = self.overrides()
        if processor is not None and len(sequences) > 1 and self.config.batch != 1:
            overrides |= images.ALONE
        detail = dataclasses.replace(task.detail(), overrides=overrides)
        spool.note(detail=detail)
        is_reference = hasattr(self.model._parameters, "reads_on_demand")
        plain = is_reference or (not self.config.compiles and runs_the_same_under_hooks(self.model))
        with borrowed(self.model), ExitStack() as changes:
            self._intervene(task, changes)
            spool.note(labels=labels, **self._what_ran())
            if task.level == LOGPROBS:
                generator = self.generator(self.model, kv_cache, self.compiled)
                return Scoring(generator, task, progress).record(sequences, self.tokenizer, spool)
            if task.level != "logits":
                with torch.no_grad():
                    spool.note(weights=sketch_model(self.model))
            passes = Passes(
                self.model, self.config, self.sink, task, progress, sequences, self.tokenizer
            )
            as_the_user = self.generator(self.model, kv_cache, self.compiled, pictured)
            try:
                if task.watch or not self._ran_compiled(task, passes, as_the_user, detail):
                    generator = self.generator(self.model, kv_cache, images=pictured)
                    passes.run(generator, None if plain or task.watch else as_the_user)
            finally:
                self.where = passes.where
            # Some kernels decide what to run at first use, and a forward may switch autocast on.
            if self.sink.autocast or any(map(is_quantised, self.model.modules())):
                spool.note(**self._what_ran())

    def _ran_compiled(
        self, task: Task, passes: Passes, generator: Generator, detail: Detail
    ) -> bool:
        """If a compiled model is to be captured eagerly, the trace says why."""
        if not self.config.compiles:
            return False
        why = EVERY_MODULE if task.eagerly else why_not_recorded_compiled(self.model)
        why = why or ("it is split over ranks" if self.config.tp > 1 else None)
        if why is None and passes.run_compiled(generator, detail):
            return True
        why = f"off, since {why or 'its matmuls cannot be seen in its compiled code'}"
        overrides = {**detail.overrides, "compilation": why}
        passes.spool.note(detail=dataclasses.replace(detail, overrides=overrides))
        return False

    def _kv_scales(self) -> dict[tuple[int, str], torch.Tensor]:
        return stored_scales(TensorFiles(self.checkpoint.folder)) if self.checkpoint else {}

    def overrides(self) -> dict[str, str]:
        """What capture changes about the way that this model runs."""
        drops = (m.training and _drops_out(m) for m in self.model.modules())
        return {TRAINING_MODE: "switched off"} if any(drops) else {}

    def _intervene(self, task: Task, changes: ExitStack) -> None:
        if task.replace:
            attention = self._what_ran()["effective"].get("attention", "eager")
            replacements = self.replacements(
                task, main_dtype(self.model), attention, input_device(self.model)
            )
            changes.enter_context(replaced(self.model, task.replace, replacements))
        changes.enter_context(keep_in_fp32(self.model, [*self.config.keep_fp32, *task.keep_fp32]))
        changes.enter_context(uncompiled(self.model, [*self.config.uncompiled, *task.uncompiled]))
        if self.config.compile == OFF:
            changes.enter_context(eager())
        elif self.config.compiles:
            changes.enter_context(without_a_limit())

    def _what_ran(self) -> dict[str, Any]:
        modules = self.sink.marked(describe(self.model))
        packed = {name for name, m in self.model.named_modules() if is_quantised(m)}
        kernels = sorted({m.kernel for m in modules if m.name in packed and m.kernel})
        own = {
            "engine": self.config.engine,
            "kernel": ", ".join(kernels),
            "tp": self.config.tp,
            "kv_cache_dtype": self.config.kv_cache_dtype or own_cache_dtype(self.model) or "auto",
            "compile": self.config.compiles and self.config.compile,
        }
        effective = {**effective_settings(self.model, modules, self.sink.autocast), **own}
        return {"modules": modules, "effective": {k: str(v) for k, v in effective.items() if v}}
