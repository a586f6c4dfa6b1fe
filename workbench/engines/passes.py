"""One task's passes over a torch model: the recorded ones, one without hooks, and a free one."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any

from torch import nn

from workbench.config.settings import Config
from workbench.engines import images
from workbench.engines.compiling import as_already_compiled, eager, plain_linears
from workbench.engines.generation import Batch, Generator, Ids
from workbench.engines.interventions import find_modules
from workbench.engines.stepping import takes_batches, takes_cache
from workbench.engines.task import Progress, Task
from workbench.engines.unhooked import LogitLog, has_own_generate, through_generate
from workbench.recorder.compiled import Matmuls
from workbench.recorder.compiled_hooks import CompiledRecorder
from workbench.recorder.hooks import Recorder
from workbench.recorder.modules import hookable
from workbench.recorder.operations import OperationWatcher
from workbench.recorder.sink import Sink
from workbench.recorder.tokenizers import Tokenizer, decode, with_pieces
from workbench.trace.schema import Detail, Sequence, Step, block_of

Generate = Callable[..., list[list[int]]]


class Passes:
    def __init__(
        self,
        model: nn.Module,
        config: Config,
        sink: Sink,
        task: Task,
        progress: Progress,
        sequences: list[Sequence],
        tokenizer: Tokenizer | None,
    ) -> None:
        self.task, self.sink, self.spool, self.progress = task, sink, sink.spool, progress
        self.model, self.sequences, self.tokenizer = model, sequences, tokenizer
        self.where: tuple[str | None, int | None] = (None, None)  # of an exception
        self.cached = config.cache and takes_cache(model)
        size = (config.batch or len(sequences)) if takes_batches(model) else 1
        self.groups = _groups(sequences, size)
        self.recorder = Recorder(model, sink.spool, config.tp, sink)
        self.watcher = OperationWatcher(model, find_modules(model, task.watch))
        self.run_number = self.step_number = 0
        self._depth = 1 + max(block_of(name)[1] or 0 for name in hookable(model))

    def run(self, generator: Generator, as_the_user: Generator | None) -> None:
        """`as_the_user` is given where hooks may change what the model computes."""
        log = LogitLog()
        with eager() if as_the_user or self.task.watch else nullcontext():
            follows = self.task.follow is not None
            chosen = self._record(generator, log if as_the_user else None, follows)
        if self.task.watch:  # only its operations are wanted
            return
        if as_the_user:
            chosen, unhooked = self._without_hooks(as_the_user, self._fed)
            self._hold_against(log, unhooked, as_the_user)
        self._own_text(as_the_user or generator, chosen)

    def run_compiled(self, generator: Generator, detail: Detail) -> bool:
        """The run without hooks comes first, and compiles. Gives False, with nothing recorded, if
        its matmuls cannot be seen, as in a CUDA graph or where the compiler writes its own.
        """
        follows, linears, log = self.task.follow is not None, plain_linears(self.model), LogitLog()
        chosen, unhooked = self._without_hooks(generator, self._fed if follows else lambda _: None)
        seen: set[nn.Module] = set()
        with as_already_compiled(), Matmuls(linears, lambda linear, x, y: seen.add(linear)):
            self._generate(generator)(self._batches()[0], 1)
        if 2 * len(seen) <= len(linears):
            return False
        for batch, ids in () if follows else zip(self._batches(), chosen):
            self._update(batch, "fed_ids", ids)
        self.spool.note(detail=replace(detail, compiled=True))
        self.recorder = recorder = CompiledRecorder(self.model, self.sink, linears)
        with as_already_compiled():
            self._record(generator.wrapped(recorder.around), log, follows=True)
        self._hold_against(log, unhooked, generator)
        self._own_text(generator, chosen)
        return True

    def _own_text(self, generator: Generator, chosen: list[list[list[int]]]) -> None:
        for batch, ids in zip(self._batches(), chosen):
            own = [self.sequences[i].own_ids for i in batch.prompts]
            if own == batch.ids and not self.task.own_text:
                ids = [_until_they_part(*pair) for pair in zip(ids, self._fed(batch))]
            elif own != batch.ids or ids != self._fed(batch):  # forced tokens hid its own text
                self.progress("generating freely", batch.number, len(self.groups))
                ids = self._generate(generator)(replace(batch, ids=own), self.count)
            self._update(batch, "free_ids", ids)

    @property
    def count(self) -> int:
        return self.task.new_tokens

    def _generate(self, generator: Generator) -> Generate:
        return generator.cached if self.cached else generator.uncached

    def _batches(self) -> list[Batch]:
        each = ([self.sequences[index] for index in group] for group in self.groups)
        return [
            Batch(number, group, [s.prompt_ids for s in own], [s.segments for s in own])
            for number, (group, own) in enumerate(zip(self.groups, each))
        ]

    def _fed(self, batch: Batch) -> list[list[int]]:
        return [list(self.sequences[i].fed_ids) for i in batch.prompts]

    def _record(
        self, generator: Generator, log: LogitLog | None, follows: bool
    ) -> list[list[list[int]]]:
        """Gives, for each batch, what the model chose in the first run."""
        generate = generator.uncached if self.task.one_pass else self._generate(generator)
        chosen = []
        for run in range(self.task.repeats):
            self.run_number, self.step_number = run, 0
            for batch in self._batches():
                forced: Ids | None = self._fed(batch)
                if not follows and run == 0:
                    forced = None if self.cached else generate(batch, self.count)
                generator.on_logits = log if run == 0 else None
                ids = self._recorded(generate, batch, forced)
                generator.on_logits = None
                if run == 0:
                    self._update(batch, "fed_ids", forced or ids)
                    chosen.append(ids)
        return chosen

    def _without_hooks(
        self, generator: Generator, fed: Callable[[Batch], Ids | None]
    ) -> tuple[list[list[list[int]]], LogitLog]:
        unhooked, chosen, generate = LogitLog(), [], self._generate(generator)
        for batch in self._batches():
            self.progress("running without hooks", batch.number, len(self.groups))
            forced = fed(batch) or (None if self.cached else generate(batch, self.count))
            generator.on_logits = unhooked
            chosen.append(generate(batch, self.count, forced))
            generator.on_logits = None
        return chosen, unhooked

    def _hold_against(self, captured: LogitLog, unhooked: LogitLog, generator: Generator) -> None:
        self.sequences = captured.held_against(unhooked, self.sequences)
        if has_own_generate(self.model):
            self.sequences = through_generate(
                self.model, captured, self.sequences, generator.images
            )

    def _recorded(self, generate: Generate, batch: Batch, forced: Ids | None) -> list[list[int]]:
        try:
            with ExitStack() as hooks:
                if self.task.watch:
                    hooks.enter_context(self.watcher)
                hooks.enter_context(self.recorder)
                hooks.callback(setattr, self.recorder, "on_block", None)
                self.recorder.on_block = self._block_done
                return generate(batch, self.task.new_tokens, forced, self._begin)
        except Exception:
            self.where = (self.recorder.running, self.step_number - 1)
            raise
        finally:
            if self.task.watch:
                self.spool.note(operations=self.watcher.operations)

    def _begin(self, step: Step) -> Step:
        step = replace(step, index=self.step_number)
        if self.run_number == 0:
            self.spool.begin(step)
        stepped = self.cached and not self.task.one_pass
        per_run = len(self.groups) * (max(self.task.new_tokens, 1) if stepped else 1)
        done, total = self.run_number * per_run + self.step_number, per_run * self.task.repeats
        if step.streams["decoder"].phase[0] == "decode":
            self.progress(f"recording decode steps, step {done}", done, total)
        else:
            self.progress("recording", 0, self._depth)
        self.recorder.begin(step, self.run_number)
        self.watcher.step = step.index
        self.step_number += 1
        return step

    def _block_done(self, layer: int) -> None:
        self.progress(f"recording, layer {layer}", layer + 1, self._depth)

    def _update(self, batch: Batch, name: str, values: Ids) -> None:
        for index, ids in zip(batch.prompts, values):
            changes: dict[str, Any] = {name: tuple(ids)}
            if name == "free_ids":
                text = decode(ids, self.tokenizer)
                changes["text"] = f"{text} [...]" if text and len(ids) < self.count else text
            sequence = replace(self.sequences[index], **changes)
            self.sequences[index] = (
                with_pieces(sequence, self.tokenizer) if name == "fed_ids" else sequence
            )
        self.spool.note(sequences=self.sequences)


def _groups(sequences: list[Sequence], size: int) -> list[list[int]]:
    """A prompt with an image runs alone: processors have no one way to batch theirs."""
    groups: list[list[int]] = []
    is_open = False
    for index, sequence in enumerate(sequences):
        is_text = not images.has(sequence.prompt)
        if not (is_open and is_text and len(groups[-1]) < size):
            groups.append([])
        groups[-1].append(index)
        is_open = is_text
    return groups


def _until_they_part(chosen: list[int], fed: list[int]) -> list[int]:
    return chosen[: next((n + 1 for n, (x, y) in enumerate(zip(chosen, fed)) if x != y), None)]
