"""The command line. It imports torch only once a command runs, so that --help is instant."""

from __future__ import annotations

import argparse
import errno
import gc
import json
import os
import shlex
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

import workbench as wb
from workbench.base.errors import UsageError, one_line, suggest
from workbench.base.files import writable
from workbench.base.heap import young_collections_only
from workbench.base.privacy import Scrubber
from workbench.base.streams import guarded_streams
from workbench.base.text import count, printable

if TYPE_CHECKING:
    from workbench.config.prompts import Prompt
    from workbench.result import Result

_DEFAULT_BUDGET = 4
_EPILOG = """\
A SIDE is pairs such as dtype=fp16,attention=eager, a pasted vLLM command, or a trace file.
Exit status: 0 agree; 1 any other verdict; 2 a wrong call or a full disk; 3 a crash."""


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        formatter = argparse.RawDescriptionHelpFormatter
        super().__init__(**options, allow_abbrev=False, epilog=_EPILOG, formatter_class=formatter)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        known, extra = super().parse_known_args(args, namespace)
        if extra and extra[0].startswith("-"):
            flag = extra[0].partition("=")[0]
            raise UsageError(f"Unknown option {flag}. {suggest(flag, self._option_string_actions)}")
        return known, extra


def _json_prompt(text: str) -> list[Prompt]:
    try:
        return [json.loads(text)]
    except ValueError:
        raise argparse.ArgumentTypeError("it is not JSON") from None


def _prompt_file(path: str) -> list[Prompt]:
    try:
        return wb.read_prompts(path)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error).rstrip(".")) from None


def _name(text: str) -> tuple[str, str | None]:
    entry, equals, module = text.rpartition("=")
    if not equals:
        raise argparse.ArgumentTypeError("write it as ENTRY=MODULE")
    return entry.strip(), module.strip() or None


def _prompt_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    prompts: Any = {"dest": "prompts", "action": "extend"}
    add("--prompt", type=lambda text: [text], metavar="TEXT", help="may be repeated", **prompts)
    add("--prompt-json", type=_json_prompt, metavar="JSON", help="chat messages or ids", **prompts)
    add("--prompts", type=_prompt_file, metavar="FILE", help="text, JSON or JSON Lines", **prompts)
    add("--tokenizer", metavar="NAME", help="use this tokenizer, not the model's")


def _question_options(parser: argparse.ArgumentParser) -> None:
    _prompt_options(parser)
    parser.add_argument(
        "--new-tokens", type=int, metavar="N", help="tokens to generate (8; of a server, 32)"
    )


def _run_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="a hub name or a folder")
    _question_options(parser)
    add("--repeats", type=int, default=1, metavar="N", help="run each side N times, to find noise")
    add("--level", default="auto", help="full, fingerprint, or auto: full where the disk has room")
    add("--only-layers", metavar="4-6,9", help="record only inside these layers")
    add("--only-modules", metavar="PATTERN", help="record only these modules, as in '*.mlp'")
    add("--only-tokens", metavar="0-63", help="record only these positions")


def _report_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--html", metavar="FILE", help="write the report")
    add("--json", metavar="FILE", help="write the verdict and the table")
    add("--markdown", metavar="FILE", help="write the text for a ticket")
    add("--redact", action="store_true", help="leave prompts, token ids and text out of the files")
    add(
        "--replay-device",
        metavar="DEVICE",
        help="cpu or cuda; by default a GPU for a large checkpoint",
    )


def _verdict_options(parser: argparse.ArgumentParser) -> None:
    _report_options(parser)
    add = parser.add_argument
    add(
        "--budget",
        type=int,
        default=_DEFAULT_BUDGET,
        metavar="N",
        help=f"model loads for the search for a cure ({_DEFAULT_BUDGET}); 0 skips it",
    )
    add("--no-replay", dest="replay", action="store_false", help="judge from the traces alone")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="workbench", description="Find where and why two runs of a model part.")
    parser.add_argument("--version", action="version", version=wb.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(
        name: str,
        run: Callable[[argparse.Namespace], int],
        text: str,
        *groups: Callable[[argparse.ArgumentParser], None],
    ) -> Callable[..., object]:
        sub = commands.add_parser(name, help=text, description=text)
        sub.set_defaults(run=run)
        for group in groups:
            group(sub)
        return sub.add_argument

    text = "from one side alone, find the settings and conditions under which it fails"
    add = command("triage", _triage, text, _question_options, _report_options)
    add("config", metavar="SIDE", help='such as "vllm serve ...", in quotes')
    add("--model", help="a hub name or a folder, in place of the side's own")
    add("--budget", type=int, metavar="N", help="the most engine starts; by default, all it needs")
    add = command("compare", _compare, "compare B with A", _run_options, _verdict_options)
    add("--a", required=True, metavar="SIDE", help="the reference")
    add("--b", required=True, metavar="SIDE", help="the side under test")
    add = command(
        "audit",
        _audit,
        "compare a side with its checkpoint in float32",
        _run_options,
        _verdict_options,
    )
    add("--config", required=True, metavar="SIDE")
    add = command("capture", _capture, "record one side as a trace", _run_options)
    add("--config", required=True, metavar="SIDE")
    add("--follow", metavar="TRACE", help="take this trace's prompts, and feed its tokens")
    add("--out", required=True, metavar="PATH")
    add = command("import", _import, "make a trace of activations that another tool saved")
    add("dump", metavar="DUMP", help="a safetensors or npz file, or a folder of npy files")
    add("--model", required=True, help="a hub name or a folder")
    _prompt_options(commands.choices["import"])
    text = "as in 'out_*=model.layers.*'; with nothing after the =, the entry is left out"
    add("--name", type=_name, action="append", default=[], metavar="ENTRY=MODULE", help=text)
    add(
        "--dtype", help="what that run computed in; by default, the narrowest that holds its values"
    )
    add("--out", required=True, metavar="PATH")
    add = command("check", _check, "read a checkpoint for faults, with no GPU and no engine")
    add("model", metavar="MODEL")
    add("--config", metavar="SIDE", help="also find what this kernel, dtype and TP size can't take")
    add("--json", metavar="FILE")
    add = command("bisect", _bisect, "find which of several settings matters", _run_options)
    add("--a", required=True, metavar="SIDE")
    add("--b", required=True, metavar="SIDE")
    add = command("what-if", _what_if, "emulate how another GPU would split quantised sums")
    add("trace", metavar="TRACE")
    add("--sms", type=int, required=True, help="multiprocessors: 72 on an A10, 108 on an A100")
    add("--tp", type=int, default=1)
    add("--model", help="the checkpoint, if it is not where the trace says")
    add = command("bundle", _bundle, "write the recorder as one file that needs only torch")
    add("--out", default="workbench_recorder.py", metavar="FILE")
    add = command("cache", _cache, "list or clear the trace cache")
    add("--clear", action="store_true")
    return parser


def _with_values_attached(words: Sequence[str]) -> list[str]:
    """A side or a prompt may start with a dash, which argparse would take for an option."""
    joined: list[str] = []
    for word in words:
        if joined and joined[-1] in ("--a", "--b", "--config", "--prompt"):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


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
    _say(repr(result))
    _write(result, args)
    if result.cure_loads and result.verdict.status != "agree":
        needs = f"\nA search for a cure needs up to {count(result.cure_loads, 'model load')}"
        _say(f"{needs}; --budget is {args.budget}.")
        if args.budget:
            _say(str(result.find_cure(args.budget)))
            _write(result, args)
    return _status(result, args)


def _status(result: Result, args: argparse.Namespace) -> int:
    for path in _files(args):
        _say(f"Wrote {path}", sys.stderr)
    return int(result.verdict.status != "agree")


def _triage(args: argparse.Namespace) -> int:
    for path in _files(args):
        writable(path)
    names = ("model", "prompts", "new_tokens", "tokenizer", "budget", "replay_device")
    result = wb.triage(args.config, **{name: getattr(args, name) for name in names})
    _say(repr(result))
    _write(result, args)
    return _status(result, args)


def _compare(args: argparse.Namespace) -> int:
    options = _verdict_arguments(args)
    return _conclude(wb.compare(args.a, args.b, **options), args)


def _audit(args: argparse.Namespace) -> int:
    options = _verdict_arguments(args)
    return _conclude(wb.audit(args.config, **options), args)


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
    from workbench.runner.warm import warm_up

    for name in ("a", "b", "config"):
        text = getattr(args, name, None)
        if text and text.lower().endswith((".yml", ".yaml")) and _is_file(text):
            setattr(args, name, text := _compose_file(text))
        if text and not _is_file(text):
            config = wb.Config.parse(text)
            if config.pasted:
                title = "" if args.run is _triage else f"--{name}\n"
                print(title + understood(config), file=sys.stderr)
            is_here = config.engine == DEFAULT and not (config.python or config.transformers)
            if is_here and args.run is not _check:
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
        args = _parser().parse_args(_with_values_attached(sys.argv[1:] if argv is None else argv))
        _prepare_sides(args)
        return int(args.run(args))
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
