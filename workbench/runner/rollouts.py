"""A file of rollouts as a side's trace, and as tokens to feed another side."""

from __future__ import annotations

import dataclasses
from itertools import cycle, islice
from pathlib import Path

from workbench.base.errors import UsageError
from workbench.base.files import PathLike, read_json
from workbench.checkpoint.architecture import context_length, dimension
from workbench.checkpoint.locate import Checkpoint, find
from workbench.checkpoint.skeleton import load_config, unknown_type
from workbench.config.rollouts import Rollout, read_rollouts
from workbench.config.settings import Config
from workbench.engines.task import Progress, Task
from workbench.engines.tokens import tokenizer_in
from workbench.recorder.facts import describe_model
from workbench.recorder.logprobs import ROOT_MODULE, record_logprobs
from workbench.recorder.tokenizers import decode, with_pieces
from workbench.runner.session import LiveSession
from workbench.runner.sides import Side
from workbench.trace.schema import LOGPROBS, ROLLOUTS, Detail, Sequence
from workbench.trace.spool import Spool


@dataclasses.dataclass
class _File:
    """An engine that has its answers already."""

    path: Path
    rollouts: list[Rollout]
    checkpoint: Checkpoint
    config: Config
    loaded: bool = True
    where: tuple[str | None, int | None] = (None, None)

    def run(self, task: Task, spool: Spool, progress: Progress) -> None:
        folder, tokenizer = self.checkpoint.folder, tokenizer_in(self.checkpoint.folder)
        is_known = not unknown_type(folder)
        stored = load_config(folder).to_dict() if is_known else read_json(folder / "config.json")
        vocabulary, sequences = dimension(stored, "vocabulary") or 0, []
        for one in self.rollouts:
            self._require_fit(one, vocabulary, context_length(stored))
            ids, text = one.response_ids, decode(one.response_ids, tokenizer)
            own = Sequence([*one.prompt_ids], one.prompt_ids, one.prompt_ids, ids, ids, text)
            about = {"line": one.line, "unscored": one.unscored, "temperature": one.temperature}
            sequences.append(with_pieces(dataclasses.replace(own, **about), tokenizer))  # type: ignore[arg-type]
        step = "Put a few lines in a file of their own, capture the engine with --follow on that "
        step += "file, and audit the trace."
        spool.note(
            model=describe_model(self.config.model, self.checkpoint, stored, tokenizer),
            sequences=sequences,
            modules=[ROOT_MODULE],
            effective={"engine": ROLLOUTS, "dtype": "bfloat16", "unknown": "dtype"},
            detail=Detail(LOGPROBS, max(len(s.fed_ids) for s in sequences), next_step=step),
        )
        best = [[[pair] for pair in zip(r.response_ids, r.logprobs)] for r in self.rollouts]
        record_logprobs(spool, sequences, best, vocabulary)

    def _require_fit(self, one: Rollout, vocabulary: int, context: int | None) -> None:
        ids, where = (*one.prompt_ids, *one.response_ids), f"{self.path}, line {one.line},"
        if max(ids) >= vocabulary:
            why = f"has the token {max(ids)}, past the vocabulary of {vocabulary:,}"
        elif context and len(ids) - 1 > context:
            why = f"has {len(ids):,} tokens, past the context of {context:,}"
        else:
            return
        raise UsageError(f"{where} {why}. Name the model that it was sampled from.")


def rollout_side(path: PathLike, model: PathLike | None) -> Side:
    rollouts = read_rollouts(path)
    if model is None:
        raise UsageError("Rollouts are judged against a checkpoint. Name it as the model.")
    config = Config(model=str(model))
    engine = _File(Path(path), rollouts, find(config), config)
    with LiveSession(engine, "B") as session:
        trace = session.run(Task([], 0))
    return Side(config, trace=trace, checkpoint=engine.checkpoint, file=Path(path))


def following_rollouts(path: PathLike, task: Task) -> Task:
    """All prompts of a run generate equally many tokens, so a shorter response starts again."""
    rollouts = read_rollouts(path)
    longest = max(len(one.response_ids) for one in rollouts)
    follow = [[[*r.prompt_ids], [*islice(cycle(r.response_ids), longest)]] for r in rollouts]
    prompts = [[*one.prompt_ids] for one in rollouts]
    return dataclasses.replace(task, prompts=[*prompts], new_tokens=longest, follow=follow)
