"""The command line. It imports torch only once a command runs, so that --help is instant."""

from __future__ import annotations

import argparse
import errno
import gc
import os
import shlex
import signal
import sys
import traceback
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

import workbench as wb
from workbench.arguments import parse
from workbench.base.errors import UsageError, one_line
from workbench.base.files import writable
from workbench.base.heap import young_collections_only
from workbench.base.privacy import Scrubber
from workbench.base.streams import guarded_streams
from workbench.base.text import count, printable

if TYPE_CHECKING:
    from workbench.result import Result


def _say(text: str, stream: TextIO | None = None) -> None:
    print(printable(text), file=stream, flush=True)


def _run_arguments(args: argparse.Namespace) -> dict[str, Any]:
    names: tuple[str, ...] = ("model", "prompts", "new_tokens", "tokenizer", "repeats", "level")
    names += ("only_layers", "only_modules", "only_tokens")
    return {name: getattr(args, name) for name in names}


def _files(args: argparse.Namespace) -> list[str]:
    return [path for path in (args.html, args.json, args.markdown) if path]


def _verdict_arguments(args: argparse.Namespace) -> dict[str, Any]:
    if args.budget < 0:
        raise UsageError(f"--budget is {args.budget}. Give a whole number from 0 up.")
    for path in _files(args):
        writable(path)
    return {**_run_arguments(args), "replay": args.replay, "replay_device": args.replay_device}


def _write(result: Result, args: argparse.Namespace) -> None:
    if args.json:
        result.to_json(args.json, redact=args.redact)
    if args.markdown:
        result.to_markdown(args.markdown, redact=args.redact)
    if args.html:
        result.to_html(args.html, redact=args.redact)


def _conclude(result: Result, args: argparse.Namespace) -> int:
    """The verdict is shown and saved first, so that stopping the search loses nothing."""
    from workbench.views.plain import labelled
    from workbench.views.remedy import remedy

    _say(repr(result))
    _write(result, args)
    if result.cure_loads and result.verdict.status != "agree":
        needs = f"\nA search for a cure needs up to {count(result.cure_loads, 'model load')}"
        _say(f"{needs}; --budget is {args.budget}.")
        if args.budget:
            _say(str(result.find_cure(args.budget)))
            _say(labelled([("Cure", remedy(result._comparison) or "None was found.")]))
            _write(result, args)
    return _status(result, args)


def _status(result: Result, args: argparse.Namespace) -> int:
    for path in _files(args):
        _say(f"Wrote {path}", sys.stderr)
    return int(result.verdict.status != "agree")


def _triage(args: argparse.Namespace) -> int:
    for path in filter(None, [*_files(args), args.failing_prompts, args.headroom]):
        writable(path)
    if args.headroom and not args.headroom.lower().endswith((".png", ".svg", ".pdf")):
        raise UsageError("--headroom writes a figure. End its name in .png, .svg or .pdf.")
    names = ("model", "prompts", "new_tokens", "tokenizer", "budget", "minutes", "replay_device")
    result = wb.triage(args.config, **{name: getattr(args, name) for name in names})
    _say(repr(result))
    _write(result, args)
    if result.triage and result.triage.prompts:
        digest = zlib.crc32(repr(result.triage.prompts).encode())
        path = result.triage.write_prompts(args.failing_prompts or f"failing-{digest:08x}.jsonl")
        _say(
            f"Wrote {path}, for --prompts with --new-tokens {result.triage.new_tokens}", sys.stderr
        )
    if args.headroom:
        _say(f"\n{result.headroom().to_string(index=False, float_format='{:.3g}'.format)}")
        result.plot_headroom().savefig(os.path.expanduser(args.headroom))
        _say(f"Wrote {args.headroom}", sys.stderr)
    return _status(result, args)


def _compare(args: argparse.Namespace) -> int:
    options = _verdict_arguments(args)
    return _conclude(wb.compare(args.a, args.b, **options), args)


def _audit(args: argparse.Namespace) -> int:
    options = _verdict_arguments(args)
    return _conclude(wb.audit(args.config, **options, earlier=args.earlier), args)


def _capture(args: argparse.Namespace) -> int:
    from workbench.views.plain import capture_text

    trace = wb.capture(args.config, **_run_arguments(args), follow=args.follow, out=args.out)
    _say(capture_text(trace))
    return int(trace.failed)


def _import(args: argparse.Namespace) -> int:
    from workbench.views.plain import capture_text

    if not args.prompts:
        raise UsageError("Give the prompts that were run: --prompt-json, --prompt or --prompts.")
    options = {
        name: getattr(args, name) for name in ("model", "prompts", "dtype", "tokenizer", "out")
    }
    trace = wb.import_trace(args.dump, names=dict(args.name), **options)
    _say(capture_text(trace))
    _say(f"It is judged as a run in {trace.manifest.effective['dtype']}; --dtype changes that.")
    _say(f"Next: workbench audit --config {shlex.quote(args.out)}")
    return 0


def _check(args: argparse.Namespace) -> int:
    if args.json:
        writable(args.json)
    report = wb.check(args.model, args.config)
    _say(repr(report))
    if args.json:
        report.to_json(args.json)
    return int(not report.ok)


def _bisect(args: argparse.Namespace) -> int:
    found = wb.bisect(args.a, args.b, **_run_arguments(args))
    _say(repr(found))
    return int(found.runs[0].verdict.status != "agree")


def _what_if(args: argparse.Namespace) -> int:
    risks = wb.what_if(Path(args.trace), sms=args.sms, tp=args.tp, model=args.model)
    _say(f"{risks.pop('source')[0]}\n{risks.head(20).to_string(index=False)}")
    return 0


def _bundle(args: argparse.Namespace) -> int:
    from workbench.recorder.bundle import write_bundle

    _say(f"Wrote {write_bundle(args.out)}")
    return 0


def _cache(args: argparse.Namespace) -> int:
    from workbench.runner import cache

    _say(f"Removed {count(cache.clear(), 'trace')}." if args.clear else cache.describe())
    return 0


_COMMANDS = {
    "triage": _triage,
    "compare": _compare,
    "audit": _audit,
    "capture": _capture,
    "import": _import,
    "check": _check,
    "bisect": _bisect,
    "what-if": _what_if,
    "bundle": _bundle,
    "cache": _cache,
}


def _is_file(text: str) -> bool:
    return os.path.isfile(os.path.expanduser(text))


def _compose_file(path: str) -> str:
    from workbench.config.paste.compose import as_command

    try:
        command = as_command(Path(path).expanduser().read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot read {path} ({one_line(error)}). Paste its text.") from None
    if command is None:
        raise UsageError(f"{path} is not a compose file. Paste the command that reads it.")
    return command


def _prepare_sides(args: argparse.Namespace) -> None:
    """Say what was understood of a paste before minutes are spent on it, and let a worker do its
    imports while this process does its own.
    """
    from workbench.config.engines import DEFAULT
    from workbench.config.paste import understood
    from workbench.config.rollouts import is_rollouts
    from workbench.runner.warm import warm_up

    for name in ("a", "b", "config"):
        text = getattr(args, name, None)
        if text and text.lower().endswith((".yml", ".yaml")) and _is_file(text):
            setattr(args, name, text := _compose_file(text))
        if text and not (_is_file(text) or is_rollouts(text)):
            config = wb.Config.parse(text)
            if config.pasted:
                title = "" if args.command == "triage" else f"--{name}\n"
                print(title + understood(config), file=sys.stderr)
            is_here = config.engine == DEFAULT and not (config.python or config.transformers)
            if is_here and args.command != "check":
                warm_up(config.env)


def _terminated(number: int, frame: object) -> NoReturn:
    raise SystemExit(128 + number)  # unwinds, so that workers and temporary files go too


def run() -> int:
    """The command. Full collections, the last one too, would only walk through torch's objects."""
    with young_collections_only():
        status = main()
        gc.freeze()
    return status


def main(argv: Sequence[str] | None = None) -> int:
    """Text that cannot be written does not stop the run, so its reports are still saved."""
    with guarded_streams() as output:
        try:
            status = _outcome(argv)
        except SystemExit as stop:  # --help and --version end so
            output.flush()
            if stop.code or output.failure is None:
                raise
            status = 0
        output.flush()
        if output.failure is None:
            return status
        _say(
            f"workbench: Cannot write to standard output: {output.failure.strerror}. Free some "
            "space, or send it elsewhere.",
            sys.stderr,
        )
        return max(status, 2)


def _outcome(argv: Sequence[str] | None) -> int:
    previous = signal.signal(signal.SIGTERM, _terminated)
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        _prepare_sides(args)
        return _COMMANDS[args.command](args)
    except UsageError as error:
        print(f"workbench: {printable(Scrubber().secrets(str(error)))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("workbench: interrupted.", file=sys.stderr)
        return 130
    except Exception as error:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            place = f" for {error.filename}" if error.filename else ""
            advice = "Free some, or set TMPDIR to a disk that has room."
            _say(f"workbench: There is no space left{place}. {advice}", sys.stderr)
            return 2
        print(printable(traceback.format_exc()), file=sys.stderr)
        print("workbench: this is a bug in the workbench. Please report it.", file=sys.stderr)
        return 3
    finally:
        signal.signal(signal.SIGTERM, previous)
