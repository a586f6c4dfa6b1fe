"""Drive llama-server: let it answer with its graph untouched, then record it on forced tokens."""

from __future__ import annotations

import re
import signal
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

from workbench.base.errors import UsageError
from workbench.checkpoint.architecture import GGUF_ONLY
from workbench.checkpoint.gguf.tensors import PAIRS_CHANNELS
from workbench.checkpoint.gguf.view import END_TOKEN, Spelling, files_in, tensors_in, with_metadata
from workbench.checkpoint.locate import Checkpoint
from workbench.checkpoint.skeleton import config_from, meta_model
from workbench.checkpoint.weights import CheckpointWeights
from workbench.config.conditions import BATCHING, PREFIX_CACHE, Conditions, in_order
from workbench.config.engines import GGUF_ENGINE
from workbench.config.images import image_parts
from workbench.config.settings import Config
from workbench.engines import tokens
from workbench.engines.common.batches import Part, Request
from workbench.engines.common.counterparts import counterparts_of
from workbench.engines.common.names import parent_name
from workbench.engines.common.passes import Passes
from workbench.engines.common.serving import Answer, Asked
from workbench.engines.llama_cpp import arguments, builds, requests
from workbench.engines.llama_cpp.dense_copy import write_dense_copy
from workbench.engines.llama_cpp.modules import Place, Translator, Values
from workbench.engines.llama_cpp.node_log import NodeLog
from workbench.engines.llama_cpp.server import EndedError, Server, output_of
from workbench.engines.llama_cpp.tokenizer import ServerTokenizer
from workbench.engines.sizing import fitted
from workbench.engines.task import LOADING, EngineError, Progress, Task
from workbench.formats.kv_cache import BlockCache
from workbench.recorder.environment import describe_environment
from workbench.recorder.facts import describe_model
from workbench.recorder.logprobs import ROOT_MODULE, record_logprobs
from workbench.recorder.sink import Earlier, Sink
from workbench.recorder.tokenizers import decode, with_pieces
from workbench.trace.schema import LOGPROBS, OPERANDS, ROOT, SUMS, Detail, Outcome, Sequence
from workbench.trace.spool import Spool

_CAUSE = re.compile(r"(?im)^.*(?:error|failed|GGML_ASSERT|abort|requires).*$")
_TENSOR = re.compile(r"(?:blk\.\d+\.)?\w+\.(?:weight|bias)")


class LlamaCppEngine:
    def __init__(self, config: Config, checkpoint: Checkpoint, tokenizer: str | None) -> None:
        self.config, self._checkpoint, self.loaded = config, checkpoint, False
        self.where: tuple[str | None, int | None] = (None, None)
        self._tensors, self._given_tokenizer = tensors_in(checkpoint.folder), tokenizer
        self._model = with_metadata(checkpoint.folder, arguments.rope_changes(config))
        self._skeleton: Any = None
        if not self._model["model_type"].startswith(GGUF_ONLY):
            built = config_from(self._model)
            self._model, self._skeleton = built.to_dict(), meta_model(built)
        self._counterparts = {} if self._skeleton is None else counterparts_of(self._skeleton)
        self._translator = Translator(self._tensors.names, self._counterparts)
        self._server: Server | None = None
        self._dense: list[str] = []  # the modules that the running server has the originals of
        self._version, self._lacking = "unknown", list[str]()

    def run(self, task: Task, spool: Spool, progress: Progress) -> None:
        if any(map(image_parts, task.prompts)):
            raise UsageError("llama.cpp is recorded on text alone. Leave the image out.")
        facts = describe_model(str(self.config.model), self._checkpoint, self._model, None)
        if (end := self._tensors.header.metadata.get(END_TOKEN)) is not None:
            facts = replace(facts, generation={"eos_token_id": [end]})
        if self._skeleton is not None:
            unread = CheckpointWeights(self._checkpoint.folder, self._skeleton).unread()
            facts = replace(facts, unread_weights=(*unread,))
        spool.note(model=facts, detail=task.detail())
        try:
            progress(LOADING, 0, 1)
            self._start(task, spool.folder.parent)
            sequences = tokens.prepare(task, self._tokenizer, self._model)
            task, labels = fitted(task, self.config, self._model, sequences, spool.folder)
            spool.note(sequences=sequences, labels=labels, detail=task.detail())
            run = self._probe if task.level == LOGPROBS else self._capture
            run(task, spool, progress, sequences)
        except EndedError as error:
            raise EngineError(self._outcome(error)) from None
        finally:
            spool.note(environment=describe_environment() | {GGUF_ENGINE: self._version})

    def _start(self, task: Task, scratch: Path) -> None:
        if self._server and self._dense == task.replace:
            return
        if self._server:
            self._server.stop()
        program, folder = builds.server_of(self.config), Path(tempfile.mkdtemp(dir=scratch))
        version = re.search(r"version: (.+)", output_of(program, "--version"))
        self._version = version[1] if version else "unknown"
        flags, self._lacking = arguments.flags_for(self.config, output_of(program, "--help"))
        file, self._dense = files_in(self._checkpoint.folder)[0], task.replace
        if task.replace:
            original = CheckpointWeights(Path(str(task.reference)), self._skeleton)
            file = write_dense_copy(self._checkpoint.folder, original, task.replace, folder)
        self._server = Server(program, ["--model", str(file), *flags], folder)
        own = ServerTokenizer(self._server, Spelling(self._checkpoint.folder))
        self._tokenizer = tokens.load_tokenizer(self._given_tokenizer) or own
        self.loaded = True

    def _outcome(self, error: EndedError) -> Outcome:
        causes = _CAUSE.findall(error.log)
        named = [(line, found[0]) for line in causes if (found := _TENSOR.search(line))]
        cause, tensor = named[0] if named else (next(iter(causes), str(error)), "")
        how = signal.Signals(-error.status).name if error.status < 0 else f"status {error.status}"
        return Outcome(
            "failed",
            "runtime" if self.loaded else "load",
            re.sub(r"^[\d.]+ [A-Z] ", "", cause.strip())[:400],  # less the log's time and level
            error.log,
            self._tensors.names.module(tensor),
            exception=how,
        )

    def _conditions(self, task: Task) -> Conditions:
        if task.conditions:
            return in_order(task.conditions[0])
        return in_order([*self.config.conditions, *[BATCHING] * (self.config.batch != 1)])

    def _groups(self, asked: list[Asked], task: Task, under: Conditions) -> list[requests.Group]:
        assert self._server is not None
        off = {BATCHING: not self._counterparts}  # without RoPE's positions, rows could be mixed up
        off[PREFIX_CACHE] = arguments.settings(self.config).get("cache_prompt") is False
        kept = [name for name in under if not off.get(name)]
        return requests.groups_of(self._server, asked, task.new_tokens, kept)

    def _serve(self, sequences: list[Sequence], task: Task, under: Conditions) -> list[Answer]:
        assert self._server is not None
        answers: dict[int, Answer] = {}
        for group in self._groups(_asked(sequences), task, under):
            node_log = requests.run(self._server, group, task.new_tokens, scored=task.scored)
            own = requests.answers_of(node_log, group, task.new_tokens, task.scored)
            answers |= {asked.prompt: answer for asked, answer in zip(group.asked, own)}
        return [answers[number] for number in range(len(sequences))]

    def _answered(self, sequence: Sequence, answer: Answer, is_led: bool = False) -> Sequence:
        sequence = replace(
            sequence,
            fed_ids=sequence.fed_ids if is_led else (*answer.ids,),
            free_ids=(*answer.ids,),
            text=decode(answer.ids, self._tokenizer),
            conditions=(*answer.conditions,),
        )
        return with_pieces(sequence, self._tokenizer)

    def _probe(self, task: Task, spool: Spool, progress: Progress, asked: list[Sequence]) -> None:
        """Each prompt under each set of conditions, with nothing recorded."""
        sequences, best, sets = list[Sequence](), [], task.conditions or [[]]
        self._look_at_the_graph()
        for number, conditions in enumerate(sets):
            progress("serving", number, len(sets))
            spool.note(effective={"conditions": "+".join(conditions)})  # in case it crashes here
            answers = self._serve(asked, task, in_order(conditions))
            sequences += map(self._answered, asked, answers)
            best += [answer.best for answer in answers]
        detail = replace(self._detail(task, sequences), next_step="Run `workbench audit` on it.")
        spool.note(sequences=sequences, detail=detail, modules=[ROOT_MODULE])
        spool.note(effective=self._effective())
        vocabulary = self._tensors.header.tensors["token_embd.weight"].shape[0]
        record_logprobs(spool, sequences, best, vocabulary)

    def _look_at_the_graph(self) -> None:
        """Only a recorded token shows which back ends run, and what the KV cache holds."""
        assert self._server is not None
        if not self._translator.backends():
            node_log = requests.run(self._server, requests.Group([Asked(0, [0])]), 1, [()])
            for graph in node_log.graphs:
                self._translator.values(graph)

    def _capture(self, task: Task, spool: Spool, progress: Progress, asked: list[Sequence]) -> None:
        progress("reproducing", 0, 1)
        conditions, sink = self._conditions(task), Sink(spool, task.level, task.filters)
        free = self._serve(asked, task, conditions)
        sequences = [self._answered(*both, bool(task.follow)) for both in zip(asked, free)]
        spool.note(sequences=sequences)
        sink.marked(
            [counterpart.module for counterpart in self._counterparts.values()] or [ROOT_MODULE]
        )
        try:
            passes = Passes(
                partial(self._record, task, conditions, sink), _asked, task, (BATCHING,)
            )
            sequences = passes.record(sequences, free, progress)
        finally:
            with suppress(UsageError):  # a crash may come before any module that the filters select
                spool.note(modules=sink.marked([*self._translator.modules()]))
            spool.note(effective=self._effective())
        spool.note(sequences=sequences, detail=self._detail(task, sequences))

    def _record(
        self,
        task: Task,
        conditions: Conditions,
        sink: Sink,
        asked: list[Asked],
        wanted: list[Request],
        step: int,
        run: int | None,
    ) -> tuple[list[Request], int]:
        assert self._server is not None
        by_prompt = {request.prompt: request for request in wanted}
        for group in self._groups(asked, task, conditions):
            own = [by_prompt[one.prompt] for one in group.asked]
            node_log = requests.run(self._server, group, task.new_tokens, [r.forced for r in own])
            for part, values in self._parts(node_log, own):
                part.score(values[Place(ROOT, "out")])
                if run is not None:
                    _keep(sink, part, values, step, run)
                step += 1
        # Recording gives the last layer all rows of a prompt, and so it may take another kernel.
        for request in wanted:
            request.errors[:] = request.errors[1:] or request.errors
        return wanted, step

    def _parts(self, node_log: NodeLog, wanted: list[Request]) -> Iterator[tuple[Part, Values]]:
        """Each prompt's rows of each pass."""
        counted = {id(row) for row in node_log.latest().values()}
        for graph in node_log.graphs:
            values = self._translator.values(graph)
            rows = [(n, row) for n, row in enumerate(graph.rows) if id(row) in counted]
            for prompt, own in groupby(rows, lambda pair: pair[1].prompt):
                numbers, (first, *rest) = zip(*own)
                cut = slice(numbers[0], numbers[-1] + 1)
                part = Part(wanted[prompt], 0, first.position, 1 + len(rest), 0)
                if [row.token for row in (first, *rest)] != part.tokens:
                    raise RuntimeError("llama-server ran other tokens than it was to be fed.")
                yield part, {place: tensor[cut] for place, tensor in values.items()}

    def _effective(self) -> dict[str, str]:
        header, given = self._tensors.header, arguments.settings(self.config)
        keys, values = arguments.cache_types(self.config)
        kinds = {info.type for info in header.tensors.values()} | {keys.upper(), values.upper()}
        is_paired = header.architecture in PAIRS_CHANNELS
        return {
            "engine": GGUF_ENGINE,
            "dtype": "float32",
            OPERANDS: "bfloat16" if "BF16" in kinds else "float16",
            **({SUMS: "float16"} if arguments.has_gpu(self._translator.backends()) else {}),
            "device": ", ".join(self._translator.backends()),
            "flash_attn": str(given.get("flash_attn", "auto")),
            **BlockCache.effective(keys, values, is_paired, self._translator.rotates),
        }

    def _detail(self, task: Task, sequences: list[Sequence]) -> Detail:
        assert self._server is not None
        unapplied = dict(
            arguments.unapplied(self.config, self._lacking, self._translator.backends())
        )
        met = {name for sequence in sequences for name in sequence.conditions}
        unapplied |= {
            name: "no request met it" for name in self.config.conditions if name not in met
        }
        why = f"the workbench does not know the modules of {self._tensors.header.architecture!r}"
        gaps = [("the modules", why, "Run `workbench check`, or compare the logits of two builds.")]
        return replace(
            task.detail(),
            unapplied=unapplied,
            gaps=(*gaps * (not self._counterparts), *arguments.unread_overrides(self.config)),
            limits={
                "context": self._server.context - 2,
                "step": arguments.micro_batch(self.config),
            },
        )


def _asked(sequences: list[Sequence], own: bool = True) -> list[Asked]:
    return [Asked(n, [*(s.own_ids if own else s.prompt_ids)]) for n, s in enumerate(sequences)]


def _keep(sink: Sink, part: Part, values: Values, index: int, run: int) -> None:
    sink.begin(step := part.step(index), run)
    if run == 0:
        sink.spool.begin(step)
    kept: dict[tuple[int, object], Earlier | None] = {}
    for (module, io, slot), rows in values.items():
        parent = None if module == ROOT else parent_name(module)
        site, key = (
            (module, 0, io, slot, parent, "decoder", (0, 1), None),
            (rows.data_ptr(), rows.shape),
        )
        kept[key] = sink.keep(rows[None], kept.get(key), sink.plan(rows[None], site))
    sink.spool.flush()
