"""The reference is not independent of the sides. Where it leans on one, that limits the blame."""

from __future__ import annotations

from importlib import metadata

from workbench.checkpoint.lazy import is_linear, is_lookup
from workbench.config.engines import DEFAULT
from workbench.engines.spec import specs
from workbench.metrics.findings import Finding, SideName, other_side
from workbench.replay.reference import Reference
from workbench.trace.schema import is_within


def may_share_code(reference: Reference, side: SideName) -> bool:
    """Whether, by all that its trace says, this side ran the model code that the replay runs."""
    manifest = reference.traces[side].manifest
    spec = specs().get(manifest.effective.get("engine", ""))
    same_release = manifest.environment.get(DEFAULT) == metadata.version(DEFAULT)
    return reference.sides[side].module is not None or (
        same_release and (spec is None or spec.transformers_modules)
    )


def _shares_code(reference: Reference, side: SideName) -> bool:
    """A saved trace may come from a patched copy of the same release."""
    return reference.sides[side].trace is None and may_share_code(reference, side)


def rests_on_model_code(reference: Reference, finding: Finding) -> bool:
    """Linears and embeddings are computed by the workbench itself."""
    if finding.error is None or finding.birth or finding.kind in ("underflow", "nondeterminism"):
        return False
    module = dict(reference.skeleton.named_modules()).get(str(finding.module))
    return module is not None and not (is_linear(module) or is_lookup(module))


def with_blame_settled(reference: Reference, found: list[Finding]) -> list[Finding]:
    """B has the user's word against it as well as the replay's. A has only the replay's, and so
    has the B of an audit.
    """
    sources, settled = reference.sources, []
    for finding in found:
        side, other = finding.side, other_side(finding.side)
        if any((f.side, f.module) == (other, finding.module) for f in found):
            settled.append(finding)
            continue
        weights = [name for name in sources.shapes if name.rpartition(".")[0] == finding.module]
        borrowed = any(not sources.own("a", n) and sources.own("b", n) for n in weights)
        if (
            side == "a"
            and "a" in sources.live
            and borrowed
            and finding.module in reference.traces["b"].sites
        ):
            what = "differs from A's module of that name, on the same input"
            finding = finding.replace(side="b", kind="weights", what=what, error=None, why=None)
        elif rests_on_model_code(reference, finding) and _is_doubtful(reference, finding):
            why = (
                f"The replay runs the same code as {other.upper()}, so it cannot say which of the "
                "two is right: the installed code may be the one with the bug"
            )
            finding = finding.replace(doubted=True, why=why)
        settled.append(finding)
    return settled


def _is_doubtful(reference: Reference, finding: Finding) -> bool:
    if finding.side == "b":
        spec = specs().get(reference.traces["b"].manifest.effective.get("engine", ""))
        other_release = (
            spec is not None and spec.transformers_modules and not may_share_code(reference, "b")
        )
        return reference.sides["a"].is_reference and other_release
    lent = any(is_within(str(finding.module), name) for name in reference.own_code)
    if lent:
        return reference.lender == "b"
    return not _shares_code(reference, "a") and may_share_code(reference, "b")
