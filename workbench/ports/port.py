"""A port: the same model in the user's own code, under other names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from workbench.base.errors import UsageError
from workbench.base.text import listing
from workbench.checkpoint.weights import transposed_weights
from workbench.metrics.findings import SideName, other_side
from workbench.ports.matching import Matcher, Source
from workbench.ports.names import Names
from workbench.ports.template import Spot, Template
from workbench.ports.translation import translate
from workbench.reference.errors import NoReferenceError
from workbench.reference.model import Reference
from workbench.runner.sides import Side
from workbench.trace.reader import Trace
from workbench.trace.schema import PORT, ROOT, Sketch
from workbench.trace.sketch import sketch


def own_code(sides: Mapping[SideName, Side], names: Names | None) -> SideName | None:
    """The side that may be a port: a live module that is not transformers', B's first."""
    live = {name: side.module for name, side in sides.items() if side.module is not None}
    own = [name for name, m in live.items() if not type(m).__module__.startswith("transformers.")]
    if names is not None and not live:
        raise UsageError("names= is for a port, and a port is a live module. Pass it as a side.")
    return max(own or ([] if names is None else live), default=None)


def needs_translating(port: Trace, other: Trace, names: Names | None) -> bool:
    held = [name.rpartition(".")[0] for name in port.manifest.weights]
    is_renamed = 2 * sum(name in other.modules for name in held) < len(held)
    is_other = names is not None or port.manifest.model.type != other.manifest.model.type
    return (is_other or is_renamed) and not (port.failed or other.failed)


def translated(
    name: SideName, sides: Mapping[SideName, Side], traces: Mapping[SideName, Trace], names: Names
) -> Trace:
    """The port as a trace under the other side's names."""
    port, own, stock = sides[name].module, traces[name], traces[other_side(name)]
    assert port is not None
    if any(x.manifest.detail.level != "full" or x.manifest.detail.filters for x in (own, stock)):
        raise UsageError(
            "A port is matched on whole traces of both sides. Use level='full' with no filters, "
            "and a shorter prompt if they do not fit."
        )
    model = sides[other_side(name)]
    try:
        reference = Reference(
            {"a": model, "b": model}, {"a": stock, "b": stock}, torch.device("cpu")
        )
        reference.require_readable()
    except NoReferenceError as error:
        raise UsageError(f"A port is matched by its weights: {error}. {error.next_step}") from None
    template, turned = Template(stock), transposed_weights(reference.skeleton)
    matcher = Matcher(template, reference.sources.shapes, own, port)
    sources = matcher.match(reference.weights["a"], turned, names)
    facts = stock.manifest.model
    config = {key: value for key, value in facts.config.items() if key != "quantization_config"}
    run = replace(
        own.manifest,
        model=replace(own.manifest.model, type=facts.type, config=config, output=facts.output),
        effective={**own.manifest.effective, "engine": PORT},
        weights=_sketches(matcher, port, turned),
    )
    return translate(template, sources, matcher.read, run, _own_names(matcher, sources))


def _sketches(matcher: Matcher, port: nn.Module, turned: set[str]) -> dict[str, Sketch]:
    """Of the port's weights, laid out as the model's. They tell why a faulty module is wrong."""
    found, weights, modules = {}, matcher.weights, dict(port.named_modules())
    for name, match in matcher.matches.items():
        located = matcher.located.get(name)
        for key in (key for key in (f"{name}.weight", f"{name}.bias") if key in matcher.shapes):
            part = key.rpartition(".")[2]
            own = [weights.get(f"{module}.{part}") for module in match.modules]
            if part == "weight" and not located:  # a norm's may have any name, and comes first
                held = (w for n, w in weights.items() if n.rpartition(".")[0] == match.modules[0])
                own = [next(held, None)]
            elif located and part == "weight":
                # torch's own linear has only one way round, and any other is the fault.
                is_linear = type(modules.get(match.modules[0])) is nn.Linear
                pieces = [replace(p, turned=p.turned and not is_linear) for p in located.pieces]
                own = [piece.matrix(weights) for piece in pieces]
            parts = [weight.detach() for weight in own if weight is not None]
            if len(parts) == len(own) and all(w.is_floating_point() for w in parts):
                weight = torch.cat(parts)
                weight = weight[located.channels.to(weight.device)] if located else weight
                found[key] = sketch(weight.T if key in turned else weight)
    return found


def _own_names(matcher: Matcher, sources: Mapping[Spot, Source]) -> dict[str, tuple[str, str]]:
    names = {}
    for name in (name for name, io in sources if io == "out" and name != ROOT):
        if match := matcher.matches.get(name):
            layout = _layout(matcher, name, sources[name, "out"])
            names[name] = (" + ".join(match.modules), ", ".join([match.by, *layout]))
            continue
        ends = [_end(sources[name, io]) for io in ("in", "out") if (name, io) in sources]
        words = "the code from {} to {}" if len(ends) > 1 else "the code up to {}"
        names[name] = (words.format(*ends), "the tensors around it")
    return names


def _end(source: Source) -> str:
    modules = listing(dict.fromkeys(place[0] or "the port" for place in source.places))
    return f"the {'input' if source.places[0][2] == 'in' else 'output'} of {modules}"


def _layout(matcher: Matcher, name: str, source: Source) -> list[str]:
    located, words = matcher.located.get(name), []
    if located and any(piece.turned for piece in located.pieces):
        words.append("transposed")
    if channels := source.channels:
        is_run = channels == tuple(range(channels[0], channels[0] + len(channels)))
        words.append(
            f"channels {channels[0]} to {channels[-1]}" if is_run else "channels reordered"
        )
    return words
