"""The words of the command line: its commands, their options, and their help."""

from __future__ import annotations

import argparse
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import workbench as wb
from workbench.base.errors import UsageError, suggest

if TYPE_CHECKING:
    from workbench.config.prompts import Prompt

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
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str,
        text: str,
        *groups: Callable[[argparse.ArgumentParser], None],
    ) -> Callable[..., object]:
        sub = commands.add_parser(name, help=text, description=text)
        for group in groups:
            group(sub)
        return sub.add_argument

    text = "from one side alone, find the settings and conditions under which it fails"
    add = command("triage", text, _question_options, _report_options)
    add("config", metavar="SIDE", help='such as "vllm serve ...", in quotes')
    add("--model", help="a hub name or a folder, in place of the side's own")
    add("--budget", type=int, metavar="N", help="the most engine starts; by default, all it needs")
    add("--minutes", type=float, default=10, help="to search for a failing input; 0 skips that")
    add("--failing-prompts", metavar="PATH", help="where to save one; by default, failing-*.jsonl")
    add("--headroom", metavar="FIGURE", help="show how close each layer is to overflowing")
    add = command("compare", "compare B with A", _run_options, _verdict_options)
    add("--a", required=True, metavar="SIDE", help="the reference")
    add("--b", required=True, metavar="SIDE", help="the side under test")
    add = command(
        "audit",
        "compare a side with its checkpoint in float32",
        _run_options,
        _verdict_options,
    )
    add("--config", required=True, metavar="SIDE", help="or a JSON Lines file of rollouts")
    add("--earlier", metavar="MODEL", help="for rollouts: the weights that they may be stale with")
    add = command("capture", "record one side as a trace", _run_options)
    add("--config", required=True, metavar="SIDE")
    add("--follow", metavar="TRACE", help="feed the tokens of this trace, or of these rollouts")
    add("--out", required=True, metavar="PATH")
    add = command("import", "make a trace of activations that another tool saved")
    add("dump", metavar="DUMP", help="a safetensors or npz file, or a folder of npy files")
    add("--model", required=True, help="a hub name or a folder")
    _prompt_options(commands.choices["import"])
    text = "as in 'out_*=model.layers.*'; with nothing after the =, the entry is left out"
    add("--name", type=_name, action="append", default=[], metavar="ENTRY=MODULE", help=text)
    add(
        "--dtype", help="what that run computed in; by default, the narrowest that holds its values"
    )
    add("--out", required=True, metavar="PATH")
    add = command("check", "read a checkpoint for faults, with no GPU and no engine")
    add("model", metavar="MODEL")
    add("--config", metavar="SIDE", help="also find what this kernel, dtype and TP size can't take")
    add("--json", metavar="FILE")
    add = command("bisect", "find which of several settings matters", _run_options)
    add("--a", required=True, metavar="SIDE")
    add("--b", required=True, metavar="SIDE")
    add = command("what-if", "emulate how another GPU would split quantised sums")
    add("trace", metavar="TRACE")
    add("--sms", type=int, required=True, help="multiprocessors: 72 on an A10, 108 on an A100")
    add("--tp", type=int, default=1)
    add("--model", help="the checkpoint, if it is not where the trace says")
    add = command("bundle", "write the recorder as one file that needs only torch")
    add("--out", default="workbench_recorder.py", metavar="FILE")
    add = command("cache", "list or clear the trace cache")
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


def parse(words: Sequence[str]) -> argparse.Namespace:
    return _parser().parse_args(_with_values_attached(words))
