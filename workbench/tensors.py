"""`SiteTensors`: one module's tensors on both sides, for a notebook."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import torch

from workbench.base.errors import UsageError
from workbench.base.text import count, module_name
from workbench.checkpoint.arithmetic import without_autocast
from workbench.explain.investigation import Investigation
from workbench.metrics.align import as_rows, row_width
from workbench.metrics.breakdown import Breakdown, Errors, break_down, over_tokens
from workbench.metrics.divergence import diverge, widen
from workbench.metrics.findings import SIDES, SideName
from workbench.metrics.heads import Heads, first_tensors, heads_of
from workbench.metrics.routes import Moe, moe_of
from workbench.runner.pair import whole_number
from workbench.trace.schema import PRIMARY, Record
from workbench.views.comparison import Comparison

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def token_rows(chosen: int | Iterable[int], total: int) -> list[int]:
    given = chosen if isinstance(chosen, Iterable) else [chosen]
    rows = [whole_number("A token", row, 0) for row in given]
    if max(rows, default=0) >= total:
        raise UsageError(f"There is no token {max(rows, default=0)}: `tokens` has {total} rows.")
    return rows


def _side(side: str) -> SideName:
    if side not in SIDES:
        raise UsageError(f"side is {side!r}. Give 'a' or 'b'.")
    return "a" if side == "a" else "b"


def _frame(errors: Errors, name: str) -> pd.DataFrame:
    columns = {"error": errors.error, "finite_error": errors.finite, "nonfinite": errors.nonfinite}
    return pd.DataFrame(columns).rename_axis(name)


class SiteTensors:
    """Each tensor is `[tokens, width]` on the CPU, in float32 or wider, with shards joined and no
    padding. Its rows are those of `tokens`. It is read when it is first asked for.
    """

    def __init__(
        self, case: Investigation, shown: Comparison, tokens: pd.DataFrame, module: str, call: int
    ) -> None:
        self.module, self.call = module, call
        self._case, self._shown, self._seen = case, shown, case.seen
        # A module that crashed has inputs and no output, and a side that stopped has fewer steps.
        own = [n for io in ("out", "in") for n in self._numbers_of(io)][:2]
        if not own:
            raise UsageError(
                f"{module_name(module)} has no recorded tensor with a row for each token"
                f"{f' in call {call}' * bool(call)}. `result.table` lists the modules."
            )
        self._numbers = np.intersect1d(own[0], own[-1])
        self.tokens = tokens.iloc[self._numbers].rename_axis("token").reset_index()

    def _records(self, side: SideName, io: str, slot: str = PRIMARY) -> list[Record]:
        return first_tensors(self._seen.traces[side], self.module, io, self.call, slot)

    def _numbers_of(self, io: str) -> list[np.ndarray]:
        found = []
        for side, trace in self._seen.traces.items():
            each = [self._seen.alignment.numbers(trace, r) for r in self._records(side, io)]
            found += [np.setdiff1d(np.concatenate(each), [-1])] if each else []
        return found

    def _ours(self, numbers: np.ndarray, rows: torch.Tensor) -> torch.Tensor:
        """A copy, since what was read may be a map of the trace's file."""
        if np.isin(self._numbers, numbers).all():  # not so for the encoder's states in a decoder
            rows = rows[torch.from_numpy(np.searchsorted(numbers, self._numbers))]
        return widen(rows).clone() if rows.is_floating_point() else rows.clone()

    def _read(self, side: SideName, io: str, slot: str = PRIMARY) -> torch.Tensor:
        records, what = self._records(side, io, slot), "output" if io == "out" else "input"
        if not records:
            raise UsageError(
                f"{side.upper()} recorded no {what} of {module_name(self.module)}. "
                "Try the module around it."
            )
        if records[0].form != "values":
            raise UsageError(
                f"{side.upper()} kept only fingerprints. For values, capture with level='full'."
            )
        return self._ours(*self._seen.alignment.rows_of(self._seen.traces[side], records))

    @cached_property
    def a(self) -> torch.Tensor:
        return self._read("a", "out")

    @cached_property
    def b(self) -> torch.Tensor:
        return self._read("b", "out")

    @cached_property
    def input_a(self) -> torch.Tensor:
        return self._read("a", "in")

    @cached_property
    def input_b(self) -> torch.Tensor:
        return self._read("b", "in")

    def inputs(self, side: str = "b") -> dict[str, torch.Tensor]:
        """Every input with a row for each token: the first as "0", others by index or keyword."""
        name, key = _side(side), (self.module, self.call, "in")
        records = self._seen.traces[name].records()
        slots = dict.fromkeys(r.slot for r in records if r.key[1:4] == key and r.stream)
        return {slot: self._read(name, "in", slot) for slot in slots}

    @cached_property
    def reference_a(self) -> torch.Tensor:
        """What the reference gives on A's own inputs."""
        return self._reference("a")

    @cached_property
    def reference_b(self) -> torch.Tensor:
        """What the reference gives on B's own inputs."""
        return self._reference("b")

    @property
    def reference(self) -> torch.Tensor:
        """That of the side at fault, or else B's."""
        return self.reference_a if self._shown.verdict.side == "a" else self.reference_b

    @without_autocast()
    def _reference(self, side: SideName) -> torch.Tensor:
        if self._case.sides[side].is_reference:
            return self._read(side, "out")
        replay = self._case.replays.get(side)
        if replay is None:
            raise UsageError(
                f"{side.upper()} was not replayed, so there is no reference. `result.gaps` and "
                "`result.checks` say why."
            )
        wanted = {record.key for record in self._records(side, "out")}
        pairs = [pair for pair in replay.outputs_of(self.module) if pair.record.key in wanted]
        if not pairs or len(pairs) < len(wanted):
            raise UsageError(
                f"The reference has no output like that of {module_name(self.module)}. "
                "Try the module around it."
            )
        numbers = np.concatenate(
            [self._seen.alignment.numbers(replay.trace, pair.record) for pair in pairs]
        )
        order = np.argsort(numbers)[(numbers < 0).sum() :]
        rows = torch.cat([as_rows(pair.computed, pair.record) for pair in pairs])
        rows = self._ours(numbers[order], rows[torch.from_numpy(order)])
        return rows.float() if rows.is_floating_point() else rows

    def by_token(self) -> pd.DataFrame:
        """`tokens`, with B's relative error against A. From fingerprints, it is an estimate."""
        seen, (in_a, in_b) = self._seen, (self._records(side, "out") for side in SIDES)
        found = diverge(seen.alignment, in_a, in_b, self.module in seen.logit_sites)
        if found is None:
            raise self._unlike()
        return self.tokens.assign(error=found.errors[self._numbers])

    def by_channel(self) -> pd.DataFrame:
        """Relative error over all tokens: inf for any inf or NaN, which `finite_error` omits."""
        return _frame(self._breakdown(self.module, "out").channels, "channel")

    def by_head(self, token: int | None = None) -> pd.DataFrame:
        """The same by head, or for a router by expert: over all tokens, or at one row of `tokens`.

        Of an attention and its last projection, this looks at that projection's input.
        """
        heads = self._heads
        if heads is None:
            raise UsageError(
                f"{module_name(self.module)} has no heads, or their order is not known. "
                "Ask for an attention module, or use by_channel()."
            )
        errors = self._breakdown(heads.module, heads.io, heads).heads
        assert errors is not None
        if token is None:
            return _frame(over_tokens(errors), heads.unit)
        (row,) = token_rows([token], len(self.tokens))
        return _frame(Errors(errors.sums[:, int(self._numbers[row])]), heads.unit)

    def by_expert(self) -> pd.DataFrame:
        """Of an MoE: `error` is that of the median token that both sides sent to the expert.

        A token's output is the sum over its experts, so a wrong one raises others' `worst_error`.
        """
        moe = self._moe
        median, worst = moe.by_expert()
        table = pd.DataFrame({"error": median, "worst_error": worst}).rename_axis("expert")
        for side in SIDES:
            table[f"tokens_{side}"] = moe.loads(side) if side in moe.routes else np.nan
        for side, ranks in moe.ranks.items():
            table[f"rank_{side}"] = pd.Series(ranks)
        return table

    def routes(self, every: bool = False) -> pd.DataFrame:
        """The rows of `tokens` that B sent to other experts than A; with `every`, all of them."""
        moe = self._moe
        if len(moe.routes) < len(SIDES) and not every:
            raise UsageError(
                f"Only {next(iter(moe.routes)).upper()} recorded its routes, so none can be "
                "compared. routes(every=True) lists them."
            )
        table = pd.DataFrame({"error": moe.errors}, index=moe.numbers)
        table["changed"] = moe.changed if len(moe.routes) == len(SIDES) else None
        for field in ("experts", "weights"):
            for side in SIDES:
                rows = getattr(moe.routes.get(side), field, None)
                table[f"{field}_{side}"] = None if rows is None else list(map(tuple, rows.tolist()))
        return self.tokens.join(table if every else table[moe.changed], "token", "inner")

    @cached_property
    def _moe(self) -> Moe:
        found = moe_of(self._seen, self.module, self.call)
        if found is None:
            raise UsageError(
                f"No routes were recorded at {module_name(self.module)}. Ask for an MoE's "
                "experts, or the module around them."
            )
        return found

    @cached_property
    def _heads(self) -> Heads | None:
        return heads_of(self._seen.b, self.module, self._shown.probe)

    @without_autocast()
    def _breakdown(self, module: str, io: str, heads: Heads | None = None) -> Breakdown:
        found = break_down(self._seen, module, io, heads, self.call)
        if found is None:
            raise self._unlike()
        return found

    def _unlike(self) -> UsageError:
        if self._seen.estimated:
            return UsageError("A side kept only fingerprints. Capture with level='full'.")
        return UsageError(
            f"A and B have no floating-point output of {module_name(self.module)} in common. "
            "Try the module around it."
        )

    def plot(self) -> Figure:
        """Error by token, head and channel, and both sides' values against the dtype's range."""
        from workbench.views.detail import detail
        from workbench.views.detail_figure import draw_detail

        found = detail(self._shown, self.module, self.call)
        return draw_detail(self._shown, self.module, self.by_token()["error"].to_numpy(), found)

    def __repr__(self) -> str:
        widths = [row_width(r) for side in SIDES for r in self._records(side, "out")[:1]]
        wide = f", {widths[-1]:,} wide" if widths else ""
        return f"<Site {module_name(self.module)}: {count(len(self.tokens), 'token')}{wide}>"
