"""`Result`: a verdict, its evidence, and the ways to show and to pursue it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

import pandas as pd

from workbench.base.errors import UsageError, require_notebook, suggest
from workbench.base.files import PathLike, write_text
from workbench.checkpoint.arithmetic import without_autocast
from workbench.config.images import image_parts
from workbench.config.settings import Config
from workbench.explain import inside
from workbench.explain.headroom import headroom
from workbench.explain.investigation import Investigation
from workbench.explain.lens import Reading, affordable, logit_lens
from workbench.explain.probes import head_probe
from workbench.explain.reproducer import write_reproducer
from workbench.metrics.findings import Check, Code, Failure, Finding, SideName, failures_of
from workbench.metrics.harm import Harm
from workbench.metrics.tokens import token_texts
from workbench.patches import PatchTensors, is_on_patches
from workbench.runner.pair import whole_number
from workbench.runner.sides import Side
from workbench.search.cure import Cure
from workbench.search.sensitivity import Effect, sensitivity
from workbench.search.triage import Triage
from workbench.search.trials import CureSearch
from workbench.tensors import SiteTensors, token_rows
from workbench.trace.reader import Trace
from workbench.trace.schema import Operation
from workbench.verdict.rules import Gap
from workbench.verdict.summary import Verdict
from workbench.verdict.tested import Tested
from workbench.views import plain
from workbench.views.command import Repeat, repeat
from workbench.views.comparison import Comparison
from workbench.views.contents import Contents, contents
from workbench.views.redaction import redacted

if TYPE_CHECKING:
    from ipywidgets import Widget
    from matplotlib.figure import Figure


def _repeat(
    shown: Comparison, verb: str, sides: dict[SideName, Side], given: Mapping[str, object]
) -> Repeat:
    named, verdict = [sides["b"]] if verb == "audit" else [sides["a"], sides["b"]], shown.verdict
    runs = sorted((shown.seen.b, shown.seen.a), key=lambda trace: not trace.is_logprobs)
    run = max((trace.manifest for trace in runs), key=lambda m: len(m.sequences))
    telling = {shown.guilty_prompt}
    if verdict.prompt is not None and verdict.position is None:  # in padding, which another causes
        lengths = [len(sequence.prompt_ids) for sequence in run.sequences]
        telling |= {lengths.index(max(lengths))} if lengths else set()
    if verdict.trigger and shown.only_logprobs:  # the others may be what triggers it
        telling = set(range(len(run.sequences)))
    return repeat(verb, named, run, given, sorted(telling & set(range(len(run.sequences)))))


class Result:
    """What `compare` and `audit` return. A notebook shows it as the report."""

    def __init__(
        self,
        case: Investigation,
        verb: str,
        given: Mapping[str, object] | None = None,
        triage: Triage | None = None,
    ) -> None:
        self._case, self._verb, self._given = case, verb, given or {}
        bare = Comparison(case.seen, case.evidence, Repeat(verb, (), None, (), {}))
        self._comparison = replace(
            bare,
            repeat=_repeat(bare, verb, case.sides, self._given),
            probe=head_probe(case.reference, "b"),
            triage=triage,
        )
        self._comparison = replace(self._comparison, cure_obstacle=self._cure.obstacle())

    @property
    def verdict(self) -> Verdict:
        return self._comparison.verdict

    @property
    def findings(self) -> list[Finding]:
        """Every fault of either side. The verdict is about the first."""
        return list(self._case.evidence.findings)

    @property
    def failures(self) -> pd.DataFrame:
        """A row for each prompt that goes wrong, with its first fault."""
        columns = [field.name for field in dataclasses.fields(Failure)]
        table = pd.DataFrame(map(vars, failures_of(self.findings)), columns=columns)
        return table.astype({"prompt": "Int64", "position": "Int64"})

    @property
    def mismatch(self) -> pd.DataFrame:
        """Of rollouts: KL estimates and importance ratios, beside those of a healthy run."""
        scored = self._case.evidence.scored.get("b")
        if not (scored and scored.figures):
            raise UsageError("mismatch is for an audit of rollouts.")
        return pd.DataFrame(scored.figures)

    @property
    def gaps(self) -> list[Gap]:
        """What the verdict does not cover. One that `.matters` rules out `agree`."""
        return list(self._case.evidence.gaps)

    @property
    def tested(self) -> Tested:
        """How far the verdict reaches: prompts, context, generated tokens and conditions."""
        return self._case.evidence.tested

    @property
    def triage(self) -> Triage | None:
        """Of `wb.triage`: its starts, the smallest failing command and the nearest working."""
        return self._comparison.triage

    @property
    def harm(self) -> Harm | None:
        return self._case.seen.harm

    @property
    def checks(self) -> list[Check]:
        """The steps that support the verdict, and those that could not run, with the reason."""
        return list(self._comparison.evidence.checks)

    @property
    def trace_a(self) -> Trace:
        return self._case.seen.a

    @property
    def trace_b(self) -> Trace:
        return self._case.seen.b

    @property
    def command(self) -> str:
        """Repeats the run. Of many prompts, it keeps the one that shows the fault."""
        return str(self._comparison.repeat)

    @cached_property
    def table(self) -> pd.DataFrame:
        """A row for each module, in execution order. docs/read-a-verdict.md lists the columns."""
        rows = self._comparison.rows()
        required = [
            "module",
            "layer",
            "error",
            "max_abs_a",
            "max_abs_b",
            "nonfinite_a",
            "nonfinite_b",
            "state_a",
            "state_b",
        ]
        return pd.DataFrame(rows, columns=None if rows else required).astype({"layer": "Int64"})

    @property
    def names(self) -> pd.DataFrame:
        """For a port or a dump: each `module` that was matched, its `own_module` there, and how."""
        return pd.DataFrame(
            self._comparison.names(), columns=["module", "own_module", "matched_by"]
        )

    @cached_property
    def tokens(self) -> pd.DataFrame:
        """A row for each token that was compared. `kl` is that of the prediction made from it."""
        seen = self._case.seen
        columns = ["prompt", "position", "phase", "stream", "id"]
        table = pd.DataFrame(map(vars, seen.alignment.tokens), columns=columns)
        table.insert(3, "text", token_texts(seen))
        table.insert(4, "kl", seen.kl)
        for side, scored in self._case.evidence.scored.items():
            starts = [len(s.prompt_ids) - 1 for s in seen.traces[side].manifest.sequences]
            errors = {
                (prompt, position): error
                for prompt, own in enumerate(scored.errors)
                for position, error in enumerate(own, starts[prompt])
            }
            places = zip(table["prompt"], table["position"])
            table[f"logprob_error_{side}"] = [errors.get(place, math.nan) for place in places]
            table["conditions"] = [scored.conditions[prompt] for prompt in table["prompt"]]
        return table

    @without_autocast()
    def site(self, module: str | None = None, call: int = 0) -> SiteTensors:
        """The tensors of a module, by default the culprit. `call` counts its calls in a step."""
        self._require_modules("site", self.trace_a, self.trace_b)
        module = self._module(module, "site")
        if is_on_patches(self._case, module):
            return PatchTensors(self._case, self._comparison, module, whole_number("call", call, 0))
        return SiteTensors(
            self._case, self._comparison, self.tokens, module, whole_number("call", call, 0)
        )

    @without_autocast()
    def logit_lens(self, tokens: int | Iterable[int] | None = None) -> pd.DataFrame:
        """Each side's top token and KL after each layer, for these rows of `tokens`, or all."""
        self._require_modules("logit_lens", self.trace_a, self.trace_b)
        rows = list(self.tokens.index) if tokens is None else token_rows(tokens, len(self.tokens))
        columns = [field.name for field in dataclasses.fields(Reading)]
        table = pd.DataFrame(map(vars, logit_lens(self._case, rows)), columns=columns)
        about = self.tokens.loc[table["token"], ["prompt", "position", "text"]]
        return pd.concat([about.reset_index(drop=True), table], axis=1)

    def explore(self) -> Widget:
        """The linked views of the report, as a widget that reads each module when it is opened."""
        require_notebook()
        return import_module("workbench.widgets.explorer").standalone(self)

    def _require_modules(self, method: str, *traces: Trace) -> None:
        for trace in (t for t in reversed(traces) if t.is_logprobs and not t.failed):
            side, step = "B" if trace is self.trace_b else "A", trace.manifest.detail.next_step
            why = f"{method}() needs the modules of {side}, and only its logprobs were seen."
            raise UsageError(f"{why} {step or 'Capture it with hooks.'}")

    def _module(self, module: str | None, method: str) -> str:
        module = self.verdict.module if module is None else module
        known = {**self.trace_a.modules, **self.trace_b.modules}
        if module is None:
            raise UsageError(f"The verdict names no module. Name one: result.{method}('lm_head').")
        if not isinstance(module, str) or module not in known:
            raise UsageError(f"There is no module {module!r}. {suggest(str(module), known)}")
        return module

    @without_autocast()
    def inside(self, module: str | None = None, side: str | None = None) -> pd.DataFrame:
        """The operations of a module, by default the culprit, with their sizes and source lines.

        The side runs once more. For a saved trace, the reference runs on the recorded inputs.
        """
        is_of_a = (side or self.verdict.side) == "a"
        self._require_modules("inside", self.trace_a if is_of_a else self.trace_b)
        module = self._module(module, "inside")
        if side not in (None, "a", "b"):
            raise UsageError(f"side is {side!r}. Give 'a' or 'b'.")
        name: SideName = "a" if is_of_a else "b"
        trace, source = self._case.seen.traces[name], self._case.sides[name]
        if module not in trace.modules:
            raise UsageError(f"{name.upper()} has no module {module!r}. Ask for the other side.")
        if source.can_be_watched:
            operations = inside.run_and_watch(source, name, trace, module)
        elif name in self._case.replays:
            operations = inside.reference_operations(self._case.replays[name], module)
        else:
            raise UsageError("Looking inside a saved trace needs its weights. Pass model=.")
        columns = [field.name for field in dataclasses.fields(Operation)]
        return pd.DataFrame([dataclasses.asdict(op) for op in operations], columns=columns)

    @without_autocast()
    def sensitivity(self, measure: int | None = None) -> pd.DataFrame:
        """A row for each quantised module, the costliest first. `kl` is the mean KL from the dense
        model with only that module quantised, emulated on the float32 reference.

        `basis` says which are measured and which estimated. `measure` is how many of the leaders to
        measure, at a forward pass each; by default, those that might be among the first eight.
        """
        measure = None if measure is None else whole_number("measure", measure, 0)
        effects, tokens = sensitivity(self._case, measure)
        columns = [field.name for field in dataclasses.fields(Effect)]
        table = pd.DataFrame(map(vars, effects), columns=columns).astype({"layer": "Int64"})
        table.attrs["tokens"] = tokens
        return table

    @cached_property
    def _headroom(self) -> pd.DataFrame:
        case, sequences = self._case, self.trace_b.manifest.sequences
        if case.reference is None or not self.trace_b.generates:
            raise UsageError("headroom() needs a text model's weights, and a side that ran.")
        own = ((*s.prompt_ids, *s.fed_ids[:-1]) for s in sequences if not image_parts(s.prompt))
        rows = headroom(case.reference, "b", [*case.loudest, *own])
        return pd.DataFrame(map(vars, rows)).astype({"layer": "Int64"})

    def headroom(self) -> pd.DataFrame:
        """For each layer, how far its values are from overflowing float16 or an FP8 cache. It is
        measured on B's prompts, and after a triage on the worst inputs that the search found.
        """
        return self._headroom.copy()

    def plot_headroom(self) -> Figure:
        from workbench.views.headroom import draw

        searched = " and the search's worst inputs" * bool(self._case.loudest)
        return draw(self._headroom, f"Headroom of the reference, on the prompts{searched}")

    @cached_property
    def _cure(self) -> Cure:
        # A cycle through `self` would keep the traces on disk.
        case, verb, shown, given = self._case, self._verb, self._comparison, self._given

        def changed(name: SideName, config: Config) -> str:
            return str(_repeat(shown, verb, {**case.sides, name: Side(config)}, given))

        return Cure(case, changed)

    @property
    def cure_loads(self) -> int | None:
        """The most model loads that `find_cure` needs; None if there is nothing to search for."""
        return None if self._cure.obstacle() else self._cure.loads()

    @without_autocast()
    def find_cure(self, budget: int | None = None, most_dense: int | None = None) -> CureSearch:
        """Try cures, within `budget` model loads. The report then shows what was tried.

        For a faithful quantisation, `.keep_dense` has at most `most_dense` modules to leave dense.
        """
        if most_dense is not None:
            most_dense = whole_number("most_dense", most_dense, 1)
        if budget is not None:
            whole_number("budget", budget, 0)
        evidence, obstacle = self._case.evidence, self._cure.obstacle()
        search = (
            CureSearch(self.harm, (), 0, obstacle=obstacle)
            if obstacle
            else self._cure.search(budget, most_dense)
        )
        detail = obstacle or search.overview
        checks = [check for check in evidence.checks if check.code is not Code.CURE]
        checks.append(Check("Cure", bool(search.trials), detail, Code.CURE))
        self._comparison = replace(
            self._comparison, evidence=replace(evidence, checks=checks), cure=search
        )
        return search

    def plot(self) -> Figure:
        from workbench.views.figure import draw

        return draw(self._comparison)

    def _redacted(self) -> Contents:
        pastes = (side.config.pasted for side in self._case.sides.values())
        return redacted(self._comparison, filter(None, pastes))

    @without_autocast()
    def to_html(self, path: PathLike, redact: bool = False) -> Path:
        """Write the report: one file that opens offline.

        With `redact`, it holds figures for each module and the settings as they were understood,
        and no prompt, generated text or paste. docs/report-a-bug.md lists what goes in.
        """
        from workbench.views.report import page, page_by_module

        if redact:
            return write_text(path, page_by_module(self._redacted()))
        return write_text(path, page(replace(self._comparison, lens=self._first_lens)))

    @cached_property
    def _first_lens(self) -> list[Reading]:
        """For a report: of the guilty token and, on a small model, the most harmed ones."""
        first = self._comparison.guilty_token
        if first is None or self.verdict.status == "agree" or self._comparison.only_logprobs:
            return []
        with suppress(UsageError):
            return logit_lens(self._case, affordable(self._case.seen, first))
        return []

    def to_json(self, path: PathLike, redact: bool = False) -> Path:
        text = plain.redacted_json(self._redacted()) if redact else plain.as_json(self._comparison)
        return write_text(path, text)

    def to_markdown(self, path: PathLike | None = None, redact: bool = False) -> str:
        """The text for a ticket. With a `path`, it is written there too."""
        from workbench.views.report import ticket

        text = ticket(self._redacted() if redact else contents(self._comparison))
        if path is not None:
            write_text(path, text)
        return text

    @without_autocast()
    def to_reproducer(self, folder: PathLike) -> Path:
        """Write the culprit's input, weights and outputs, and a script that shows the mismatch.

        Like a trace, the input reveals the prompt.
        """
        if self.verdict.module is None:
            self._require_modules("to_reproducer", self.trace_a, self.trace_b)
        return write_reproducer(self._case, folder)

    @without_autocast()
    def _repr_html_(self) -> str:
        from workbench.views.report import fragment

        return fragment(self._comparison)

    def __repr__(self) -> str:
        return plain.terminal_text(self._comparison)
