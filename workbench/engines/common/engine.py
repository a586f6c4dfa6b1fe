"""Drive a serving engine: reproduce under the user's own settings first, then capture."""

from __future__ import annotations

import dataclasses
import os
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Mapping
from collections.abc import Sequence as Many
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Protocol

import msgspec
from safetensors.torch import save_file

from workbench.base.errors import UsageError
from workbench.base.heap import young_collections_only
from workbench.checkpoint.adapter import Adapter
from workbench.checkpoint.architecture import dimension
from workbench.checkpoint.locate import Checkpoint
from workbench.checkpoint.outputs import named_head, require_text_checkpoint
from workbench.checkpoint.skeleton import keep_first_layers, meta_model, stored_generation_config
from workbench.config.conditions import BATCHING, Conditions, in_order
from workbench.config.settings import OFF, Config
from workbench.engines import images, tokens
from workbench.engines.common.batches import Request
from workbench.engines.common.calls import Finished, Hooks, Loaded, Names
from workbench.engines.common.counterparts import counterparts_of, with_keys
from workbench.engines.common.failures import first_failure
from workbench.engines.common.passes import Passes
from workbench.engines.common.serving import Answer, Asked, serve_in_groups
from workbench.engines.common.sketches import Piece, joined
from workbench.engines.sizing import fitted
from workbench.engines.task import LOADING, EngineError, Progress, Task
from workbench.formats.registry import stored_layout, stored_settings
from workbench.recorder.environment import describe_environment
from workbench.recorder.facts import describe_model, with_adapter
from workbench.recorder.generation import steering
from workbench.recorder.logprobs import record_logprobs
from workbench.recorder.sink import Sink
from workbench.recorder.tokenizers import decode, with_pieces
from workbench.trace.schema import LOGPROBS, Detail, Model, Outcome, Sequence
from workbench.trace.spool import Spool

_OWN_NAMES = "names: transformers cannot build this model, so its modules have the engine's names"


class Launch(Protocol):
    """An engine under one side's settings. It starts when it is first asked to."""

    scratch: Path  # where its ranks leave their failures
    replica: int
    changes: Mapping[str, str | None]  # of the side, in the engine that runs

    def serve_group(
        self, group: list[Asked], new_tokens: int, conditions: Many[str], scored: int | None = 0
    ) -> list[Answer]:
        """For each prompt, the greedy tokens and the best candidates for each. So many of its own
        last tokens are `scored` too. With None, no token is.
        """

    def limits(self) -> dict[str, int]: ...

    def call(self, name: str, **arguments: object) -> list[Any]:
        """Every rank's answer, as JSON. A rank has `describe`, `attach`, `start`, `finish`,
        `weights` and `detach`, and whatever its own engine asks.
        """


class ServingEngine(ABC):
    _launch: Launch
    _adapter: Adapter | None = None

    def __init__(
        self,
        config: Config,
        checkpoint: Checkpoint,
        tokenizer: str | None,
        model: Any,
        standins: str | None,
    ) -> None:
        """`model` is its config, with the side's overrides. `standins` is the label of any."""
        self.config, self.name = config, os.path.expanduser(str(config.model))
        self.loaded, self._hf, self._standins = False, model, standins
        self.where: tuple[str | None, int | None] = (None, None)
        require_text_checkpoint(self._hf)
        if named_head(self._hf):
            raise UsageError(
                f"{self._hf.architectures[0]} generates no text, and pooling models are not "
                "recorded. Use engine=transformers."
            )
        self._depth = dimension(self._hf.to_dict(), "layers")
        keep_first_layers(self._hf, config.layers)
        self._checkpoint = checkpoint
        self._adopt_settings()
        self._hub = hub = hub_of(config, checkpoint)
        self._tokenizer_name = tokenizer or self.name
        self._tokenizer = tokens.load_tokenizer(self._tokenizer_name, **hub)
        # Now, before the engine patches transformers' classes.
        self._skeleton = meta_model(self._hf, config.trusts_code)
        self._counterparts = {} if self._skeleton is None else counterparts_of(self._skeleton)
        self._prefix = getattr(self._skeleton, "base_model_prefix", "model")

    @abstractmethod
    def _new_launch(self, scratch: Path) -> Launch: ...

    @abstractmethod
    def _load(self, task: Task, sequences: list[Sequence], spool: Spool) -> list[Answer] | None:
        """Start it, unless it runs. Where capture has to change a setting, this gives the answers
        under the user's own.
        """

    @abstractmethod
    def _own_conditions(self) -> Conditions:
        """Those that the side's settings ask for."""

    @abstractmethod
    def _unapplied(self, met: set[str]) -> dict[str, str]:
        """The settings that did not act, given the serving conditions that were met."""

    def _generation(self) -> dict[str, object]:
        """What a server would apply to a request that sets nothing."""
        return steering(stored_generation_config(self._checkpoint.folder, self._hf).to_dict())

    def _after_logprobs(self) -> str:
        return "Run `workbench audit` on this side."

    def _fed(self, own: list[list[int]], spool: Spool) -> list[list[int]]:
        """The tokens to force, given those that it chose."""
        return own

    def run(self, task: Task, spool: Spool, progress: Progress) -> None:
        labels = [self._standins] if self._standins else []
        labels += [] if self._counterparts else [_OWN_NAMES]
        facts = self._facts()
        processor = self._processor if any(map(images.has, task.prompts)) else None
        sequences = tokens.prepare(task, self._tokenizer, facts.config, processor)
        task, reduced = fitted(task, self.config, facts.config, sequences, spool.folder)
        labels += reduced
        spool.note(model=facts, sequences=sequences, labels=labels, detail=task.detail())
        if not hasattr(self, "_launch"):
            self._launch = self._new_launch(Path(tempfile.mkdtemp(dir=spool.folder.parent)))
        try:
            run = self._probe if task.level == LOGPROBS else self._capture
            with young_collections_only():
                progress(LOADING, 0, 1)
                run(task, spool, progress, sequences, labels)
        except UsageError:
            raise
        except Exception as error:
            failure = first_failure(self._launch.scratch)
            if failure is None:
                raise
            raise EngineError(self._renamed(failure)) from error
        finally:
            # Last, since asking about GPUs would take memory from an engine that is still to load.
            spool.note(environment=describe_environment(gpus=not self._standins))

    @cached_property
    def _processor(self) -> Any:
        options = self.config.engine_arguments().get("mm_processor_kwargs") or {}
        return images.load_processor(self.name, **self._hub, **options)

    def _asked(self, sequences: list[Sequence], own: bool = True) -> list[Asked]:
        return [
            Asked(n, images.unexpanded_ids(s.prompt, self._processor), s.prompt)
            if images.has(s.prompt)
            else Asked(n, list(s.own_ids if own else s.prompt_ids))
            for n, s in enumerate(sequences)
        ]

    def _adopt_settings(self) -> bool:
        """Whether there are settings that an engine reads and transformers does not, such as
        ModelOpt's hf_quant_config.json. The trace's config must then have them.
        """
        folder = self._checkpoint.folder
        if getattr(self._hf, "quantization_config", None) or not stored_layout(folder):
            return False
        self._hf.quantization_config = stored_settings(folder)
        return True

    def _facts(self) -> Model:
        facts = describe_model(self.name, self._checkpoint, self._hf.to_dict(), self._tokenizer)
        facts = with_adapter(facts, self._adapter)
        return dataclasses.replace(facts, generation=self._generation())

    def _renamed(self, failure: Outcome) -> Outcome:
        """An engine's transformers backend calls every base model `model`."""
        module = str(failure.module)
        if module in self._counterparts or not module.startswith("model."):
            return failure
        own = self._prefix + module.removeprefix("model")
        error = str(failure.error).replace(module, own)
        return dataclasses.replace(failure, module=own, error=error)

    def _conditions(self, task: Task) -> Conditions:
        return in_order(task.conditions[0]) if task.conditions else self._own_conditions()

    def _serve(
        self, sequences: list[Sequence], task: Task, conditions: Many[str], scored: int = 0
    ) -> list[Answer]:
        def serve(group: list[Asked]) -> list[Answer]:
            return self._launch.serve_group(group, task.new_tokens, conditions, scored)

        return serve_in_groups(self._asked(sequences), conditions, serve)

    def _detail(self, task: Task, sequences: list[Sequence]) -> Detail:
        unapplied = self._unapplied(
            {name for sequence in sequences for name in sequence.conditions}
        )
        return dataclasses.replace(task.detail(), unapplied=unapplied, limits=self._launch.limits())

    def _answered(self, sequence: Sequence, answer: Answer, fed: Many[int]) -> Sequence:
        if images.has(sequence.prompt):
            expanded = tuple(answer.prompt_ids)
            sequence = dataclasses.replace(sequence, own_ids=expanded, prompt_ids=expanded)
        sequence = dataclasses.replace(
            sequence,
            fed_ids=tuple(fed),
            free_ids=tuple(answer.ids),
            text=decode(answer.ids, self._tokenizer),
            conditions=tuple(answer.conditions),
        )
        return with_pieces(sequence, self._tokenizer)

    def _probe(
        self, task: Task, spool: Spool, progress: Progress, asked: list[Sequence], labels: list[str]
    ) -> None:
        """Each prompt under each set of conditions, with no hook."""
        self._load(task, asked, spool)
        sequences, best, sets = [], [], task.conditions or [[]]
        for number, conditions in enumerate(sets):
            progress("serving", number, len(sets))
            spool.note(effective={"conditions": "+".join(conditions)})  # in case it crashes here
            answers = self._serve(asked, task, conditions, task.scored)
            sequences += [self._answered(s, a, a.ids) for s, a in zip(asked, answers)]
            best += [answer.best for answer in answers]
        self._note_loaded(self._launch.call("describe", names=self._names()), task, spool, labels)
        detail = dataclasses.replace(
            self._detail(task, sequences), next_step=self._after_logprobs()
        )
        spool.note(sequences=sequences, detail=detail)
        if self._launch.replica == 0:
            vocabulary = dimension(self._hf.to_dict(), "vocabulary") or 0
            record_logprobs(spool, sequences, best, vocabulary)

    def _capture(
        self, task: Task, spool: Spool, progress: Progress, asked: list[Sequence], labels: list[str]
    ) -> None:
        free, launch = self._load(task, asked, spool), self._launch
        progress("reproducing", 0, 1)
        conditions = self._conditions(task)
        free = free or self._serve(asked, task, conditions)
        fed = self._fed([answer.ids for answer in free], spool)
        sequences = [
            self._answered(sequence, answer, sequence.fed_ids if task.follow else own)
            for sequence, answer, own in zip(asked, free, fed)
        ]
        changed = {key.removeprefix("arg."): value or OFF for key, value in launch.changes.items()}
        hooks = Hooks(str(spool.folder), task.level, task.filters, task.eagerly)
        each = launch.call("attach", names=self._names(), hooks=hooks)
        loaded = self._note_loaded(each, task, spool, labels)
        changed |= loaded.overrides
        batches = BATCHING in conditions and len(sequences) > 1
        if loaded.mixes_rows and batches:  # the replay rounds each request's inputs apart
            conditions = tuple(name for name in conditions if name != BATCHING)
            changed["batching"] = "one prompt at a time"
        elif batches and any(images.has(sequence.prompt) for sequence in sequences):
            changed |= images.ALONE
        as_run = partial(dataclasses.replace, overrides=changed, compiled=loaded.compiled)
        spool.note(sequences=sequences, detail=as_run(task.detail()))
        passes = Passes(partial(self._run_hooked, task, conditions), self._asked, task, conditions)
        sequences = passes.record(sequences, free, progress)
        pieces = [] if task.level == "logits" else launch.call("weights")
        launch.call("detach")
        spool.note(
            sequences=sequences,
            detail=as_run(self._detail(task, sequences)),
            weights=joined(
                piece for rank in pieces for piece in msgspec.convert(rank, list[Piece])
            ),
        )

    def _run_hooked(
        self,
        task: Task,
        conditions: Conditions,
        group: list[Asked],
        requests: list[Request],
        step: int,
        run: int | None,
    ) -> tuple[list[Request], int]:
        launch, pixels = self._launch, None
        if chat := group[0].chat:
            made, pixels = images.inputs(chat, self._processor), str(launch.scratch / "images")
            save_file({name: tensor.contiguous().clone() for name, tensor in made.items()}, pixels)
        launch.call("start", requests=requests, first_step=step, run=run, images=pixels)
        launch.serve_group(group, task.new_tokens, conditions, scored=None)
        # Only a rank that has the logits has scored the tokens.
        ranks = msgspec.convert(launch.call("finish"), list[Finished])
        done = max(ranks, key=lambda rank: len(rank.requests[0].gaps))
        return done.requests, done.last_step + 1

    def _names(self) -> Names:
        counterparts = self._counterparts
        with suppress(Exception):  # without the keys, modules are still matched by name and shape
            counterparts = with_keys(counterparts, self._skeleton, self._checkpoint.folder)
        return Names(counterparts, self._prefix)

    def _note_loaded(self, answers: object, task: Task, spool: Spool, labels: list[str]) -> Loaded:
        """Put the modules of all ranks together. The first rank speaks for the rest."""
        ranks = msgspec.convert(answers, list[Loaded])
        modules = {module.name: module for rank in ranks for module in rank.modules}
        ordered = [modules[name] for name in {**self._counterparts, **modules} if name in modules]
        spool.note(
            modules=Sink(spool, task.level, task.filters).marked(ordered),
            effective=ranks[0].effective,
            labels=[*ranks[0].labels, *labels],
        )
        return ranks[0]


def hub_of(config: Config, checkpoint: Checkpoint) -> dict[str, Any]:
    return {"revision": checkpoint.revision, "trust_remote_code": config.trusts_code}
