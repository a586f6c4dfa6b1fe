"""The reference is not independent of the sides. Where it leans on one, that limits the blame."""

from __future__ import annotations

from importlib import metadata

from workbench.checkpoint.lazy import is_linear, is_lookup
from workbench.config.engines import DEFAULT
from workbench.engines.spec import specs
from workbench.metrics.findings import Finding, SideName, other_side
from workbench.recorder.modules import is_library_code
from workbench.reference.model import Reference
from workbench.trace.schema import is_within


def may_share_code(reference: Reference, side: SideName) -> bool:
    """Whether, by all that its trace says, this side ran the model code that the replay runs."""
    manifest = reference.traces[side].manifest
    spec = specs().get(manifest.effective.get("engine", ""))
    same_release = manifest.environment.get(DEFAULT) == metadata.version(DEFAULT)
    if reference.traces[side].is_translated:
        return False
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
    settled = []
    for finding in found:
        shared = any(
            (f.side, f.module) == (other_side(finding.side), finding.module) for f in found
        )
        if not shared and _is_on_bs_weights(reference, finding):
            what = "differs from A's module of that name, on the same input"
            moved = {"side": "b", "explains": (("a", finding.module),)}
            finding = finding.replace(
                kind="weights", what=what, error=None, why=None, pattern=(), **moved
            )
        elif rests_on_model_code(reference, finding) and (
            why := _doubt(reference, finding, shared)
        ):
            why += ", so it cannot say who is right"
            finding = finding.replace(doubted=True, why=why, pattern=())
        settled.append(finding)
    return settled


def _is_on_bs_weights(reference: Reference, finding: Finding) -> bool:
    """A has another module there, which was held against a stock one made of B's weights."""
    sources = reference.sources
    weights = [name for name in sources.shapes if name.rpartition(".")[0] == finding.module]
    borrowed = any(not sources.own("a", name) and sources.own("b", name) for name in weights)
    return (
        finding.side == "a"
        and "a" in sources.live
        and borrowed
        and finding.module in reference.traces["b"].judged
    )


def _doubt(reference: Reference, finding: Finding, shared: bool) -> str | None:
    """B has the user's word against it as well as the replay's. A has only the replay's, and so has
    the B of an audit, and a difference that both sides share.
    """
    side, name = finding.side, str(finding.module)
    module = reference.skeleton.get_submodule(name)
    patched = type(module).__module__.startswith(f"{DEFAULT}.") and not is_library_code(module)
    if side == "a" and not shared:
        lent = any(is_within(name, own) for own in reference.code.lent)
        like_b = not _shares_code(reference, "a") and may_share_code(reference, "b")
        if reference.code.lender == "b" if lent else like_b:
            return "The replay runs the same code as B"
    if patched and reference.sides[side].module is None:
        return f"The replay runs a {type(module).__name__} that has been patched in this process"
    spec = specs().get(reference.traces[side].manifest.effective.get("engine", ""))
    other_release = spec and spec.transformers_modules and not may_share_code(reference, side)
    if other_release and (shared or reference.sides["a"].is_reference):
        return f"The replay runs another release of {DEFAULT} than {side.upper()} did"
    return None
