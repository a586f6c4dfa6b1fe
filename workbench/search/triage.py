"""From one side alone: run it as a server would, go on to its modules, and say what a fault needs.

`starts.py` runs the engine, and `reduction.py` chooses what to run. This file turns their findings
into one verdict.
"""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path

from workbench.base.errors import UsageError
from workbench.base.files import PathLike, write_text
from workbench.base.privacy import Scrubber
from workbench.base.text import capitalised, count, listing, printable
from workbench.config.conditions import Conditions, in_order
from workbench.config.settings import COMPILED, Config
from workbench.engines.spec import spec_of
from workbench.engines.task import Task
from workbench.explain.investigation import Investigation
from workbench.metrics.findings import Code
from workbench.runner.progress import say
from workbench.runner.sides import Side
from workbench.search.changes import bare_name, hookable, removable
from workbench.search.engine_runs import Ahead
from workbench.search.reduction import Cause, Reduction, most_starts
from workbench.search.starts import Fault, Judge, OutOfStartsError, Run, Starts, fault_of
from workbench.verdict.evidence import Evidence
from workbench.verdict.rules import Gap, decide
from workbench.verdict.trigger import RIGHT_ALONE, quoted, trigger_words

_FEW_IDS = 12
_PLAIN_VALUE = re.compile(r"[\w.:+-]{1,24}", re.ASCII)  # a sentence quotes no JSON, path or prose


@dataclass(frozen=True)
class Start:
    command: str
    outcome: str


@dataclass(frozen=True)
class Triage:
    """docs/find-the-trigger.md defines each field."""

    starts: tuple[Start, ...]
    failing: str | None = None
    conditions: Conditions = ()
    working: str | None = None
    stopped: str | None = None
    prompts: tuple[list[int], ...] | None = None  # the failing input that the search found
    new_tokens: int | None = None  # and how many tokens it has to generate

    def write_prompts(self, path: PathLike) -> Path:
        """Save the failing input, for `--prompts` or `read_prompts`."""
        if not self.prompts:
            raise UsageError("The search found no failing input, so there is none to write.")
        lines = (json.dumps({"prompt_token_ids": ids}) for ids in self.prompts)
        return write_text(path, "\n".join(lines) + "\n")

    def __str__(self) -> str:
        lines = [f"Triage took {count(len(self.starts), 'engine start')}:"] * bool(self.starts)
        lines += [f"  {start.outcome}: {start.command}" for start in self.starts]
        if self.prompts and self.new_tokens:
            size = f"{count(sum(map(len, self.prompts)), 'token')}, and {self.new_tokens:,} new"
            ids = f" Its ids: {listing(self.prompts)}." * (sum(map(len, self.prompts)) <= _FEW_IDS)
            lines += [f"Shortest failing input: {size}.{ids}"]
        if self.failing:
            under = f", under {listing(self.conditions)}" if self.conditions else ""
            lines += [f"Smallest failing command{' so far' * bool(self.stopped)}{under}:"]
            lines += [f"  {self.failing}"]
        if self.working:
            lines += ["Nearest working command:", f"  {self.working}"]
        elif self.failing and not self.stopped:
            lines += ["No command that was run works."]
        return "\n".join(lines + [f"It stopped early: {self.stopped}."] * bool(self.stopped))


class _Stop(Enum):
    INTERRUPTED = "it was interrupted"
    BUDGET = "the budget of {starts} was spent"


class Search:
    def __init__(
        self, side: Side, task: Task, judge: Judge, budget: int | None, ahead: Ahead = Ahead.NOTHING
    ) -> None:
        self._config, self._budget = side.config, budget
        self._starts = Starts(side, task, judge, budget, ahead)
        self._reduction: Reduction | None = None
        self._stop: _Stop | None = None

    def run(self) -> tuple[Investigation, Triage]:
        self._announce()
        try:
            self._search()
        except KeyboardInterrupt:
            if not self._starts.runs:
                raise
            self._stop = _Stop.INTERRUPTED
        except OutOfStartsError:
            self._stop = _Stop.BUDGET
        own = self._starts.runs[self._config]
        run = self._reduction.smallest if self._reduction else own
        case = self._verdict(run)
        tested = replace(case.evidence.tested, conditions=in_order(self._starts.tested))
        evidence = replace(self._with_trigger(case.evidence), tested=tested, separating=None)
        return replace(case, evidence=evidence), self._record(run)

    def _announce(self) -> None:
        healthy = len({self._config, hookable(self._config)})
        faulty = healthy - 1 + most_starts(len(removable(self._config)))
        budget = "" if self._budget is None else f" The budget is {self._budget}."
        say(
            f"Triage needs {count(healthy, 'engine start')} if all is well, and about {faulty} if "
            f"one setting is at fault.{budget}"
        )

    def _search(self) -> None:
        run = self._starts.first()
        if not run.fault:  # a fault may be too small for the logprobs to show
            run = self._starts.by_audit(self._config)
            if run.fault is not Fault.WRONG:
                return
        self._reduction = Reduction(self._starts, run)
        self._reduction.run()
        if run.fault is Fault.WRONG:
            self._starts.by_audit(self._reduction.smallest.side.config)

    def _verdict(self, run: Run) -> Investigation:
        """The audit of `run`'s modules where that says as much as its logprobs, or else those."""
        captured = self._starts.runs.get(hookable(run.side.config))
        if captured and self._stop is not _Stop.INTERRUPTED:
            self._starts.judge_capture(captured)
        audit, logprobs = captured.audit if captured else None, run.logprobs
        if logprobs is None or logprobs.seen.b.failed:
            return _on(run.case, run)
        if captured is None or audit is None or audit.seen.b.failed:
            crash = audit and f"capture failed ({audit.seen.b.manifest.outcome.error})"
            why = crash or f"triage stopped before it captured them, as {self._stopped()}"
            gap = Gap(
                Code.ONLY_LOGPROBS,
                "the modules of this run",
                why,
                "Run `workbench audit` on this side.",
            )
            return _on(with_gaps(logprobs, [gap]), run)
        changes = _differences(run.side.config, captured.side.config)
        if fault_of(logprobs) and not audit.evidence.findings:
            where = f"With {quoted(changes)}" if changes else "Under hooks"
            note = f"{where} no module is wrong, so the fault lies where hooks do not see."
            evidence = replace(logprobs.evidence, notes=[note, *logprobs.evidence.notes])
            return _on(replace(logprobs, evidence=evidence), run)
        audit = _with_checks_of(logprobs, audit)
        if changes:
            why = f"only their logprobs were judged, and the modules with {quoted(changes)}"
            step = "Hooks cannot run otherwise."
            gaps = [gap for gap in logprobs.evidence.gaps if gap.matters]
            audit = with_gaps(
                audit,
                [*gaps, Gap(Code.ONLY_LOGPROBS, "this run's own settings", why, step, False)],
            )
        return _on(audit, captured)

    def _with_trigger(self, evidence: Evidence) -> Evidence:
        reduction, ways, proof = self._reduction, [], RIGHT_ALONE
        if reduction and reduction.causes:
            ways = [(c.settings, some) for c in reduction.causes for some in c.sets]
            proof = _proof(self._config, reduction.causes, reduction.is_cured)
        elif reduction and not reduction.conditions_refuted:
            ways = [((), some) for some in reduction.smallest.sets if some]
        names = [name for keys, some in ways for name in (*map(bare_name, keys), *some)]
        terms = [(*(_pair(self._config, key) for key in keys), *some) for keys, some in ways]
        sentence = f"{trigger_words(terms)} {proof}" if ways else None
        return replace(evidence, trigger=(*dict.fromkeys(names),), trigger_sentence=sentence)

    def _stopped(self) -> str | None:
        starts = count(len(self._starts.runs), "start")
        return self._stop.value.format(starts=starts) if self._stop else None

    def _record(self, smallest: Run) -> Triage:
        causes = self._reduction.causes if self._reduction else []
        return Triage(
            tuple(
                Start(command_of(run.side.config), _outcome(run))
                for run in self._starts.runs.values()
            ),
            command_of(smallest.side.config) if smallest.fault else None,
            smallest.conditions,
            command_of(causes[0].working.side.config) if causes else None,
            self._stopped(),
        )


def _on(case: Investigation, run: Run) -> Investigation:
    return replace(case, sides={**case.sides, "b": run.as_it_fails})


def with_gaps(case: Investigation, more: Sequence[Gap]) -> Investigation:
    """A gap that matters takes the place of one on the same subject that does not."""
    evidence = case.evidence
    every = sorted(dict.fromkeys([*evidence.gaps, *more]), key=lambda gap: not gap.matters)
    serious = {gap.subject for gap in every if gap.matters}
    gaps = [gap for gap in every if gap.matters or gap.subject not in serious]
    was = evidence.status
    status = decide(was == "failed", evidence.findings, was == "collapse", gaps)
    return replace(case, evidence=replace(evidence, gaps=gaps, status=status))


def _with_checks_of(logprobs: Investigation, audit: Investigation) -> Investigation:
    own = {check.name for check in audit.evidence.checks}
    checks = [check for check in logprobs.evidence.checks if check.name not in own]
    return replace(
        audit, evidence=replace(audit.evidence, checks=[*checks, *audit.evidence.checks])
    )


def _safe_pairs(config: Config) -> dict[str, str]:
    return Scrubber(config.pairs()).data(config.pairs())


def _pair(config: Config, key: str) -> str:
    """A setting for a sentence. One that the side does not spell out is on by default."""
    value = _safe_pairs(config).get(key, COMPILED)
    return bare_name(key) + f"={value}" * bool(value != COMPILED and _PLAIN_VALUE.fullmatch(value))


def _differences(own: Config, other: Config) -> list[str]:
    before, after = own.pairs(), other.pairs()
    keys = [key for key in {**before, **after} if before.get(key) != after.get(key)]
    return [_pair(other, key) if key in after else f"{bare_name(key)}=null" for key in keys]


def _proof(config: Config, causes: Sequence[Cause], is_cured: bool) -> str:
    """Say which change was run, and to which command."""

    def words(cause: Cause) -> str:
        key = next(iter(cause.remedy))
        ran = cause.working.case.seen.b.manifest.effective
        values = {k: value for k, value in cause.remedy.items() if value is not None}
        if values:
            return f"with {quoted(f'{bare_name(k)}={value}' for k, value in values.items())}"
        if key in ran and ran[key] != config.pairs().get(key):
            return f"with `{key}={ran[key]}`"
        return f"without `{bare_name(key)}`"

    change = listing([words(cause) for cause in (causes if is_cured else causes[:1])])
    claim = "the output is right"
    if not is_cured:
        claim = "the smallest failing command is right; no run showed that of the whole command"
    return f"{capitalised(change)} {claim}."


def command_of(config: Config) -> str:
    safe = Config.from_pairs(list(_safe_pairs(config).items()))
    serving = spec_of(safe).serving
    return printable(serving.command(safe) if serving else str(safe))


def _outcome(run: Run) -> str:
    if run.fault is None:
        return "right" if run.audit and not run.audit.seen.b.failed else "right by its logprobs"
    under = " or ".join(listing(some) for some in run.sets if some)
    return run.fault.value + f" under {under}" * bool(under)
