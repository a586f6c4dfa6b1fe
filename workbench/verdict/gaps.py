"""What is not accounted for, of the four things that `agree` needs: settings, inputs, modules and
the end-to-end check. Each function is pure.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping

from workbench.base.text import count, listing, module_name, percent
from workbench.config.images import image_parts
from workbench.crosschecks.run import Checked
from workbench.metrics import tolerances as t
from workbench.metrics.findings import Code, SideName, other_side
from workbench.metrics.jumps import plain_bounds, within_rounding
from workbench.metrics.observation import Observation
from workbench.metrics.question import quantisation, runs_gguf
from workbench.recorder.generation import QUANTISED_CACHE
from workbench.replay.pair import REPORT_IT
from workbench.replay.results import ModuleResult, Reason
from workbench.trace.reader import Trace
from workbench.trace.schema import ROOT, TRAINING_MODE, UNRELATED, block_of, enclosing
from workbench.verdict.configs import config_differences, overridden_keys
from workbench.verdict.rules import Gap
from workbench.verdict.unjudged import words_for

Results = Mapping[SideName, Mapping[str, ModuleResult]]


def find_gaps(checked: Checked, results: Results) -> list[Gap]:
    """Those that matter come first."""
    seen = checked.replayed.seen
    if seen.a.failed or seen.b.failed:
        return [] if seen.has_logprobs else list(_modules(checked, results))
    gaps = [*_generation(seen), *_idle_differences(seen), *_integer_results(seen)]
    gaps += [*_unexercised_keys(seen, checked), *_overrides(checked)]
    for side, trace in seen.traces.items():
        gaps += [
            *_without_hooks(seen, checked, side),
            *_settings(seen, side),
            *_unread(trace, seen.name(side)),
            *_spans(trace, seen.name(side)),
            *_unseen_ids(trace, seen.name(side)),
        ]
    gaps += [*_tokens(seen, checked), *_end_to_end(seen, checked), *_unhooked(seen, checked)]
    gaps += _modules(checked, results)
    return sorted(gaps, key=lambda gap: not gap.matters)


def _generation(seen: Observation) -> Iterator[Gap]:
    a, b = seen.a.manifest.model.generation, seen.b.manifest.model.generation
    names = [] if a is None or b is None else [n for n in {**a, **b} if a.get(n) != b.get(n)]
    if a is not None and b is not None and runs_gguf(seen.a) != runs_gguf(seen.b):
        # The file names only one of the original's end tokens, and none of its other settings.
        own, all_ends = (
            one.get("eos_token_id") for one in ((a, b) if runs_gguf(seen.a) else (b, a))
        )
        names = ["eos_token_id"] if all_ends and own and own[0] not in all_ends else []
    if a is not None and b is not None and names:
        values = [
            f"{name} is {_shown(a.get(name))} in {seen.name('a')} and "
            f"{_shown(b.get(name))} in {seen.name('b')}"
            for name in names
        ]
        why = (
            f"{listing(values, 4)}, so their own generate can give other text; capture decodes "
            "greedily"
        )
        # gptqmodel switches sampling on in every checkpoint that it writes. That moves no logit.
        by_quantiser = names == ["do_sample"] and quantisation(seen.a) != quantisation(seen.b)
        step = "Give both sides the same generation config."
        yield Gap(Code.GENERATION, "generation settings", why, step, matters=not by_quantiser)
    if any(QUANTISED_CACHE in (settings or {}).items() for settings in (a, b)):
        why = "capture runs with an exact cache"
        yield Gap(
            Code.GENERATION,
            "=".join(QUANTISED_CACHE),
            why,
            "Compare the text of generate with and without it.",
        )


def _shown(value: object) -> str:
    return "not set" if value is None else json.dumps(value)[:40]


def _idle_differences(seen: Observation) -> Iterator[Gap]:
    """Settings that differ, and that this question gave no chance to act."""
    differing = {s.name for s in seen.settings if s.group == "asked" and s.differs}
    run = seen.b.manifest
    prompts = [sequence.prompt for sequence in run.sequences]
    if "batch" in differing and len(run.sequences) == 1:
        yield Gap(
            Code.UNTESTED_SETTING,
            "batch",
            "with one prompt, nothing was batched",
            "Give two or more prompts, of unequal lengths.",
        )
    if "batch" in differing and len(run.sequences) > 1 and any(map(image_parts, prompts)):
        why = "each prompt with an image ran alone"
        yield Gap(
            Code.UNTESTED_SETTING,
            "batch",
            why,
            "Compare prompts of text alone, or leave batch= out.",
        )
    if "cache" in differing and run.detail.new_tokens < 2:
        yield Gap(
            Code.UNTESTED_SETTING,
            "cache",
            "no step read from the KV cache",
            "Ask for two or more new tokens.",
        )


def _unexercised_keys(seen: Observation, checked: Checked) -> Iterator[Gap]:
    """A key that differs and leaves every module right may still act on other prompts, as a window
    does on longer ones. Where a fault was found, the settings show the keys.
    """
    model = checked.replayed.reference.skeleton if checked.replayed.reference else None
    for one in [] if checked.findings else config_differences(seen.a, seen.b, model):
        why = f"the config says {_shown(one.a)} in A and {_shown(one.b)} in B, and these prompts "
        step = "Give both sides the same value, or a prompt on which it acts, such as a longer one."
        yield Gap(Code.CONFIG_KEY, one.key, f"{why}did not show what that changes", step)


def _overrides(checked: Checked) -> Iterator[Gap]:
    """An audit's reference runs under the side's config, so that its arithmetic can be judged."""
    reference = checked.replayed.reference
    is_audit = reference is not None and reference.sides["a"].is_reference
    for one in overridden_keys(reference) if reference and is_audit else ():
        why = f"it ran with {_shown(one.b)} where the checkpoint says {_shown(one.a)}, and the "
        step = "Compare it with a side that does not override it."
        yield Gap(Code.CONFIG_KEY, one.key, f"{why}reference took its value", step)


def _integer_results(seen: Observation) -> Iterator[Gap]:
    for record in (r for r in seen.b.records() if seen.b.is_result(r) and not r.is_float):
        ours, theirs = seen.b.read(record), seen.a.read(seen.a.find(record.key)[0])
        if differing := int((ours.flatten() != theirs.flatten()).sum()):
            yield Gap(
                Code.INTEGERS,
                f"the integers of output {record.slot}",
                f"{differing:,} of {ours.numel():,} differ, and a tie in rounding can do that",
                "Compare the values that they were chosen or rounded from.",
            )


def _without_hooks(seen: Observation, checked: Checked, side: SideName) -> Iterator[Gap]:
    manifest, expected = seen.traces[side].manifest, checked.expected.get(ROOT)
    allowed = max(plain_bounds(seen.roundoff)[1], t.MARGIN * expected.worst if expected else 0)
    # Large logits round coarsely, and so tip closer choices.
    deficit = max(t.NOT_REPRODUCED, t.MARGIN * seen.roundoff * seen.ranges[side].site(ROOT).max_abs)
    for index, sequence in enumerate(manifest.sequences):
        error = sequence.unhooked_error or 0
        if error > allowed or (sequence.unhooked_deficit or 0) > deficit:
            changed = (
                listing(manifest.detail.overrides)
                or "hooks on, nothing compiled, and no call of generate"
            )
            size = (
                f"logits {percent(error)} off"
                if allowed < error < UNRELATED
                else "other output than"
            )
            step = "Switch off compilation, CUDA graphs and the rest one at a time, "
            step += "to learn which it is."
            fits = (
                checked.replayed.reference.fits(side)
                if checked.replayed.reference and side in checked.replayed.judged
                else {}
            )
            if len(manifest.sequences) > 1 and any(fit.mixes_rows for fit in fits.values()):
                step = "Its kernels round a whole batch's inputs together, so give it one prompt."
            yield Gap(
                Code.OTHER_WITHOUT_HOOKS,
                f"{seen.name(side)} under its own settings",
                f"for prompt {index} it gives {size} the recorded run's, so the recorded run does "
                f"not show the fault (to record it, this changed: {changed})",
                step,
            )
            return


def _settings(seen: Observation, side: SideName) -> Iterator[Gap]:
    own, other = (seen.traces[s].manifest for s in (side, other_side(side)))
    for name, why in own.detail.unapplied.items():
        yield Gap(
            Code.UNTESTED_SETTING,
            f"{name} in {seen.name(side)}",
            why,
            "Compare the engine's own text with and without it.",
        )
    images = {manifest.requested.get("image") for manifest in (own, other)}
    if side == "b" and len(images - {None}) == 2:
        step = "Run each image's server, and give it as endpoint=URL."
        yield Gap(
            Code.UNTESTED_SETTING,
            "the difference between the two images",
            "no container was started",
            step,
        )
    for subject, why, step in own.detail.gaps:
        yield Gap(Code.ENGINE, f"{subject} of {seen.name(side)}", why, step)
    if TRAINING_MODE in own.detail.overrides and TRAINING_MODE not in other.detail.overrides:
        why = "its dropout is on, and capture switched that off"
        yield Gap(
            Code.UNTESTED_SETTING, f"{seen.name(side)}'s {TRAINING_MODE}", why, "Call model.eval()."
        )
    for why, step in own.detail.left_out:
        yield Gap(Code.UNRECORDED, f"a part of {seen.name(side)}", why, step, matters=False)


def _unread(trace: Trace, side: str) -> Iterator[Gap]:
    """A spare head does no harm. A tensor of a module that ran, or of its stack, may."""
    names = trace.manifest.model.unread_weights
    stacks = {module.stack for module in trace.modules.values()} - {None}
    stacks |= {stack.partition(".")[2] for stack in stacks if stack}  # stored with no prefix
    ran = trace.modules if trace.manifest.detail.compiled else trace.sites
    near = [n for n in names if block_of(n)[0] in stacks or n.rpartition(".")[0] in ran]
    if names:
        yield Gap(
            Code.CHECKPOINT,
            f"{count(len(names), 'tensor')} of {side}'s checkpoint ({listing(near or names, 3)})",
            "the loader did not read them",
            "Run `workbench check`, and see that config.json describes these weights.",
            matters=bool(near),
        )


def _spans(trace: Trace, side: str) -> Iterator[Gap]:
    """The end-to-end check shows that what a span hides did not change this output."""
    if trace.manifest.detail.compiled:
        yield Gap(
            Code.COMPILED_SPAN,
            f"a fault in {side}'s compiled code that hardly moves the residual stream",
            "only each linear's input and output can be seen there",
            "Run it in float32, where a smaller fault stands out.",
            matters=False,
        )


def _unseen_ids(trace: Trace, side: str) -> Iterator[Gap]:
    """The server was sent the checkpoint's ids, and may make others of the same prompt."""
    sequences = [s for s in trace.manifest.sequences if s.own_count is not None]
    if sequences:
        is_counted = all(s.own_count for s in sequences)
        is_chat = any(not isinstance(s.prompt, str) for s in sequences)
        yield Gap(
            Code.UNSEEN_IDS,
            f"the {'chat template' if is_chat else 'tokenizer'} of {side}",
            "the server gives only the number of a prompt's tokens"
            if is_counted
            else "the server gives neither a prompt's token ids nor their number",
            "Open its /tokenize route, or give the prompts as token ids.",
            matters=not is_counted,
        )


def _tokens(seen: Observation, checked: Checked) -> Iterator[Gap]:
    if seen.harm is None:
        why = "the sides have none in common"
        yield Gap(
            Code.UNRECORDED,
            "the logits",
            why,
            "Record both with the same head, on the same tokens.",
        )
        return
    if seen.alignment.parted and not (checked.replayed.is_complete or checked.scored):
        why = "the sides were fed different tokens from there on, and have no replay"
        where = listing(
            f"prompt {p} from position {at}" for p, at in sorted(seen.alignment.parted.items())
        )
        yield Gap(Code.UNRECORDED, where, why, "Capture one side with --follow.")
    if any("tokens" in trace.manifest.detail.filters for trace in seen.traces.values()):
        why = (
            "they were not recorded, and the text is "
            f"{'the same' if seen.harm.same_text else 'different'}"
        )
        yield Gap(
            Code.UNRECORDED,
            "the positions outside --only-tokens",
            why,
            "Capture all tokens.",
            not seen.harm.same_text,
        )


def _end_to_end(seen: Observation, checked: Checked) -> Iterator[Gap]:
    for side, drift in checked.drifts.items():
        if not drift.adds_up:
            own, expected = drift.own, drift.expected
            yield Gap(
                Code.UNEXPLAINED,
                f"{seen.name(side)}'s divergence",
                f"no one module is wrong, yet its logits are {percent(own.median)} off for "
                "the median "
                f"token and {percent(own.worst)} for the worst, where rounding gives "
                f"{percent(expected.median)} and {percent(expected.worst)}",
                "Run it in a wider dtype, where a smaller fault stands out.",
            )
    for side in checked.unsteady:
        why = "they differ from the first by more than rounding, and have no replay"
        yield Gap(
            Code.UNSTEADY,
            f"{seen.name(side)}'s later runs",
            why,
            "Repeat this at the full level, with the checkpoint.",
        )
    for check in checked.unfinished:
        yield Gap(Code.UNFINISHED, check.name.lower(), check.detail, REPORT_IT)


def _unhooked(seen: Observation, checked: Checked) -> Iterator[Gap]:
    """Logprobs that are within their tolerance show that no module changed this output by more."""
    for side, scored in checked.scored.items():
        for subject, why, advice in scored.gaps:
            yield Gap(Code.UNEXPLAINED, f"{subject} of {seen.name(side)}", why, advice)
        manifest = seen.traces[side].manifest
        step = manifest.detail.next_step or "Capture it with hooks."
        if scored.trigger and "endpoint" in manifest.requested:  # the step ends in its pairs
            step += f",conditions={'+'.join(scored.trigger)}"
        yield Gap(
            Code.ONLY_LOGPROBS,
            f"the modules of {seen.name(side)}",
            "only logprobs were seen",
            step,
            matters=False,
        )


def _modules(checked: Checked, results: Results) -> Iterator[Gap]:
    """An unjudged module does not matter if A vouches for it: the two sides are within rounding of
    each other everywhere, that module or one around it included. That bound is wider than a
    kernel's own, so A vouches for an unknown rounding of inputs only if it has that too.
    """
    seen = checked.replayed.seen
    close = seen.harm is not None and bool(seen.matched) and within_rounding(seen)
    groups: dict[tuple[Reason, str, str, tuple[str, ...]], list[SideName]] = {}
    for side in (side for side in seen.traces if side not in checked.scored):
        names: dict[Reason, list[str]] = {}
        for name in (n for n in seen.traces[side].judged if results[side][n].state == "unjudged"):
            names.setdefault(results[side][name].reason, []).append(name)
        for reason, members in names.items():
            words = words_for(reason, checked.replayed.obstacles.get(side))
            groups.setdefault((reason, *words, tuple(members)), []).append(side)
    for (reason, why, next_step, modules), sides in groups.items():
        owners = listing(seen.name(side) for side in sides)
        subject = f"{count(len(modules), 'module')} of {owners}"
        subject += f" ({listing(map(module_name, modules), 3)})"
        if all(len(seen.traces[side].judged) == len(modules) for side in sides):
            subject, why = f"every module of {owners}", f"there was no replay ({why})"
        matched = (n in seen.divergences or enclosing(n, seen.divergences) for n in modules)
        is_alone = reason is Reason.OTHER_INPUT_ROUNDING and len(sides) == 1
        yield Gap(reason, subject, why, next_step, is_alone or not (close and all(matched)))
