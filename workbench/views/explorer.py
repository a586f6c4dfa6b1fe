"""The explorer's data and code. The report embeds them, and the widget sends them as asked for."""

from __future__ import annotations

import base64
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from workbench.base.privacy import Scrubber
from workbench.base.text import module_name, printable
from workbench.explain.lens import Reading
from workbench.metrics.align import row_count, row_width
from workbench.metrics.breakdown import BIAS, Errors, over_tokens
from workbench.metrics.dtypes import compute_dtype, limits
from workbench.metrics.findings import SIDES
from workbench.metrics.heads import first_tensors
from workbench.metrics.observation import Site
from workbench.metrics.routes import Moe, moe_of
from workbench.metrics.tokens import token_texts
from workbench.metrics.tolerances import COLLAPSE_KL
from workbench.trace.schema import Operation
from workbench.verdict.summary import statement
from workbench.verdict.unjudged import words_for
from workbench.views import wording
from workbench.views.comparison import Comparison
from workbench.views.detail import detail, ranks
from workbench.views.layers import calm_error, columns, curves, mark_text, marked

Data = dict[str, Any]

SCRIPTS = Path(__file__).with_name("js")
MOST_TOKENS = 4096
_MOST_BARS = 256  # for the channels of a module
_MOST_OPERATIONS = 60
_MOST_ROUTES = 50
# What a report spends on its modules, nearest to the culprit first.
_TOKEN_BYTES, _HEAD_BYTES, _VALUES_READ = 4_000_000, 2_000_000, 2**29
# codes.js reads these: 2 + 1,000 * (log10(x) + 20), with a code each for NaN, zero and inf.
_NONE, _ZERO, _NONFINITE = 0, 1, 2**16 - 1


def encoded(errors: ArrayLike) -> str:
    """Errors as 16-bit logarithms, good to 0.1%."""
    values = np.asarray(errors, dtype=float)
    codes = 2 + np.rint(1000 * (np.log10(np.nan_to_num(values).clip(1e-20, 1e45)) + 20))
    special = [np.isnan(values), values == 0, np.isinf(values)]
    codes = np.select(special, [_NONE, _ZERO, _NONFINITE], codes)
    return base64.b64encode(codes.astype("<u2").tobytes()).decode()


@cache
def script(entry: str) -> str:
    """A module of js/ with all that it imports, as one text. Their names share one scope."""
    parts: dict[str, str] = {}

    def add(name: str) -> None:
        text, pattern = (SCRIPTS / name).read_text("utf-8"), r'(?m)^import [^;]*"\./(.+)";\n'
        for needed in re.findall(pattern, text):
            if needed not in parts:
                add(needed)
        parts[name] = re.sub(r"(?m)^export (?!default)", "", re.sub(pattern, "", text))

    add(entry)
    return "\n".join(parts.values())


@cache
def explorer_styles() -> str:
    paths = (SCRIPTS / "vendor" / "uPlot.min.css", SCRIPTS / "explorer.css")
    return "\n".join(path.read_text("utf-8") for path in paths)


def _binned(errors: Errors) -> Data:
    count = len(errors.finite)
    size = math.ceil(count / _MOST_BARS)
    starts = np.arange(0, count, size)
    spoiled = np.add.reduceat(errors.nonfinite, starts) > 0
    worst = encoded(np.fmax.reduceat(errors.finite, starts))
    return {"count": count, "size": size, "errors": worst, "bad": np.flatnonzero(spoiled).tolist()}


class Explorer:
    """All text passes through `_plain`, which scrubs it."""

    def __init__(self, comparison: Comparison) -> None:
        self.comparison, self.seen = comparison, comparison.seen
        self.layers = columns(comparison)
        self.sites = [site for column in self.layers for site in column.sites]
        self._scrubber = Scrubber()

    def _plain(self, value: object) -> Any:
        """As JSON can hold it: NaN is null, and inf a string."""
        if isinstance(value, str):
            return self._scrubber.text(printable(value))
        if isinstance(value, float):
            return None if value != value else "inf" if math.isinf(value) else float(f"{value:.6g}")
        if isinstance(value, dict):
            return {key: self._plain(item) for key, item in value.items()}
        if isinstance(value, (list, tuple, np.ndarray)):
            return [self._plain(item) for item in value]
        return value

    @cached_property
    def shown(self) -> np.ndarray:
        """Of too many tokens, those around the guilty one, and then the most harmed prompts'."""
        tokens, guilty = self.seen.alignment.tokens, self.comparison.guilty_token or 0
        numbers, prompts = np.arange(len(tokens)), np.array([token.prompt for token in tokens])
        if len(tokens) <= MOST_TOKENS:
            return numbers
        harm = np.zeros(prompts.max() + 1)
        np.fmax.at(harm, prompts, self.seen.kl)
        order = np.lexsort([abs(numbers - guilty), -harm[prompts], prompts != prompts[guilty]])
        return np.sort(order[:MOST_TOKENS])

    @cached_property
    def first_module(self) -> int:
        """The culprit, or else the module that is furthest off."""
        names, module = [site.module.name for site in self.sites], self.comparison.verdict.module
        if module in names:
            return names.index(module)
        return int(np.argmax([s.divergence.worst if s.divergence else -1 for s in self.sites]))

    def overview(self) -> Data:
        comparison, seen, mark = self.comparison, self.seen, marked(self.comparison, self.layers)
        drawn, dtypes = curves(comparison, self.layers), map(compute_dtype, seen.traces.values())
        narrow = min(dtypes, key=lambda name: limits(name).max)
        cost = comparison.evidence.cost
        facts = {
            "sides": {side: wording.side_name(comparison, side) for side in SIDES},
            "range": {"dtype": narrow, "low": limits(narrow).tiny, "high": limits(narrow).max},
            "calm": calm_error(comparison),
            "collapse": COLLAPSE_KL,
            "klName": wording.kl_name(self.comparison),
            "generates": seen.b.generates,
            "estimated": seen.estimated or seen.has_logprobs,
            "logprobs": self._conditions() if comparison.only_logprobs else None,
            "mark": None
            if mark is None
            else {"layer": mark, "text": mark_text(comparison, self.layers[mark])},
            "curves": asdict(drawn),
            "layers": [
                {
                    "label": column.label,
                    "title": column.title,
                    "bad": [side.upper() for side in SIDES if column.nonfinite(side)],
                    "cost": max((cost[n] for n in column.names if n in cost), default=None),
                }
                for column in self.layers
            ],
            "modules": self._modules(),
        }
        guilty = np.searchsorted(self.shown, comparison.guilty_token or 0)
        return {
            **self._plain(facts),
            "start": {"module": self.first_module, "token": int(guilty)},
            "tokens": self._tokens(),
            "map": encoded([column.errors[self.shown] for column in self.layers]),
        }

    def _conditions(self) -> list[str]:
        """Of each prompt. The explorer then shows only tokens."""
        scored = [*self.comparison.evidence.scored.values()][-1:]
        return [wording.conditions_name(met) for own in scored for met in own.conditions]

    def _tokens(self) -> Data:
        tokens, shown = self.seen.alignment.tokens, self.shown.tolist()
        texts = token_texts(self.seen, self._scrubber)
        return {
            "total": len(tokens),
            "prompt": [tokens[n].prompt for n in shown],
            "position": [tokens[n].position for n in shown],
            "phase": "".join(
                "e" if tokens[n].stream == "encoder" else tokens[n].phase[0] for n in shown
            ),
            "text": [printable(texts[n]) for n in shown],
            "kl": encoded(self.seen.kl[self.shown]),
        }

    def _modules(self) -> list[Data]:
        evidence, rows = self.comparison.evidence, {r["module"]: r for r in self.comparison.rows()}
        found = {f.module: statement(self.seen, f) for f in reversed(evidence.findings)}
        overflows = {op.module: op for op in evidence.overflows}
        modules = []
        for index, column in enumerate(self.layers):
            for name, site in zip(column.names, column.sites):
                row, op = rows[name], overflows.get(name)
                own: Data = {"name": module_name(name), "layer": index, "finding": found.get(name)}
                for side in SIDES:
                    keys = ("state", "added", "allowed", "max_abs", "nonfinite", "dtype", "kernel")
                    own[side] = [row[f"{key}_{side}"] for key in keys]
                    reason, obstacle = (
                        evidence.results[side][name].reason,
                        evidence.obstacles.get(side),
                    )
                    extent = getattr(site, side)
                    own[side] += [
                        words_for(reason, obstacle)[0],
                        extent and len(extent.bad_padding),
                    ]
                own["patches"] = any(r.on_patches for r in self.seen.b.sites.get(name, ())[:1])
                sizes = [row["error"], row["median_error"], row["quantization_cost"]]
                inner = op and [op.code, op.true_max_abs, op.dtype]
                modules.append({**own, "sizes": sizes, "overflow": inner})
        return modules

    def module(self, index: int, tokens: bool = True, values: bool = True) -> Data:
        """What opening a module shows. `values` reads its tensors."""
        site, data = self.sites[index], dict[str, Any]()
        if site.divergence and tokens:
            data["tokens"] = encoded(site.divergence.errors[self.shown])
        if not values or self.comparison.only_logprobs:
            return {**data, "brief": True}
        name = site.module.name
        found = detail(self.comparison, name)
        if found.output:
            counts = found.output.counts
            used = np.flatnonzero(counts.sum(0)[1:]) + 1
            span = slice(used[0], used[-1] + 1) if len(used) else slice(1, 1)
            data["values"] = {"low": int(span.start) - BIAS, "counts": counts[:, span].tolist()}
            data["channels"] = _binned(found.output.channels)
        if found.heads and found.by_head:
            heads, at = over_tokens(found.by_head), found.heads
            data["heads"] = {
                "unit": at.unit,
                "where": self._plain(at.module.rpartition(".")[2]) if at.io == "in" else None,
                "errors": encoded(heads.finite),
                "bad": np.flatnonzero(heads.nonfinite).tolist(),
                "map": encoded(found.by_head.error[self.shown]),
            }
        if moe := moe_of(self.seen, name):
            data["moe"] = self._moe(moe)
        if max(trace.manifest.ranks for trace in self.seen.traces.values()) > 1:
            data["ranks"] = self._plain(
                [
                    [r.side.upper(), r.rank, r.holds, r.extent.largest, r.extent.nonfinite, r.error]
                    for r in ranks(self.seen, name)
                ]
            )
        evidence = self.comparison.evidence
        if evidence.operations and name == self.comparison.verdict.module:
            side = evidence.findings[0].side
            data["operations"] = self.operations(
                evidence.operations, side, evidence.operations_rerun
            )
        return data

    def _moe(self, moe: Moe) -> Data:
        (median, worst), sides = moe.by_expert(), list(moe.routes)
        data = {
            "sides": sides,
            "median": encoded(median),
            "worst": encoded(worst),
            "ranks": moe.ranks,
            "total": len(moe.numbers),
            "changed": int(moe.changed.sum()),
        }
        listed = np.flatnonzero(moe.changed & np.isin(moe.numbers, self.shown))
        rows = [
            [
                int(np.searchsorted(self.shown, moe.numbers[n])),
                *(moe.routes[side].experts[n].tolist() for side in sides),
                float(moe.errors[n]),
            ]
            for n in np.sort(listed[np.argsort(-moe.errors[listed])[:_MOST_ROUTES]])
        ]
        return {**data, "loads": {s: moe.loads(s) for s in sides}, "rows": self._plain(rows)}

    def operations(self, every: Sequence[Operation], side: str, rerun: bool) -> Data:
        """Those of the first step that makes an inf or NaN, or else of the first."""
        step = min((op.step for op in [op for op in every if op.born] or every), default=0)
        own = [op for op in every if op.step == step]
        rows = [
            [
                op.name,
                op.dtype,
                op.max_abs,
                op.nonfinite,
                op.true_max_abs,
                op.code,
                op.source,
                op.born,
            ]
            for n, op in enumerate(own)
            if n < _MOST_OPERATIONS or op.born
        ]
        about = {"side": side.upper(), "rerun": rerun, "step": step, "count": len(own)}
        return self._plain({**about, "rows": rows})

    def lens(self, readings: Iterable[Reading]) -> dict[int, list[object]]:
        """By the token's place among those shown."""
        found: dict[int, list[object]] = {}
        for r in (reading for reading in readings if reading.token in self.shown):
            row = [r.layer, r.top_a, r.probability_a, r.top_b, r.probability_b, r.kl]
            place = int(np.searchsorted(self.shown, r.token))
            found.setdefault(place, []).append(self._plain(row))
        return found

    def _values_of(self, site: Site) -> int:
        records = first_tensors(self.seen.b, site.module.name)
        return sum(row_count(r) * row_width(r) for r in records if r.form == "values")

    def whole(self) -> Data:
        """For a report, which has no kernel to ask."""
        first, details = self.first_module, dict[int, Data]()
        for_tokens, for_heads, to_read = _TOKEN_BYTES, _HEAD_BYTES, _VALUES_READ
        faulty = {finding.module for finding in self.comparison.evidence.findings[:_MOST_BARS]}

        def distance(n: int) -> tuple[bool, bool, int]:
            return n != first, self.sites[n].module.name not in faulty, abs(n - first)

        for index in sorted(range(len(self.sites)), key=distance):
            reads = index == first or self._values_of(self.sites[index]) <= to_read
            to_read -= self._values_of(self.sites[index]) * reads
            details[index] = data = self.module(index, for_tokens > 0, reads)
            for_tokens -= len(data.get("tokens", ""))
            if "heads" in data:
                for_heads -= len(data["heads"]["map"])
                data["heads"] |= {"map": None} if for_heads < 0 and index != first else {}
        lens = self.lens(self.comparison.lens)
        return {**self.overview(), "details": details, "lens": lens}
