"""Write a compose file's vLLM service as the `docker run` command that means the same."""

from __future__ import annotations

import re
import shlex
import textwrap
from collections.abc import Iterator
from typing import Any, NoReturn

import yaml

from workbench.base.errors import UsageError
from workbench.config.paste import shell
from workbench.config.paste.cleaning import plain
from workbench.config.paste.commands import has_launcher
from workbench.config.paste.others import refuse_other_engines

Service = dict[str, Any]

_COMPOSE = re.compile(
    r"(?m)^[ \t]*(services:[ \t]*(#.*)?$|(command|entrypoint):(\s|$))|^\{\s*\"services\""
)
_KUBERNETES = re.compile(r"(?m)^[ \t-]*(apiVersion:|containers:[ \t]*$|args:[ \t]*(\[|$))")
_KEPT_OPTIONS = {"ports": "-p", "ipc": "--ipc", "shm_size": "--shm-size", "runtime": "--runtime"}


class _Loader(yaml.SafeLoader):  # type: ignore[misc]  # PyYAML ships no types
    """Every scalar stays as it was typed. YAML 1.1 would make `off` a truth value, and `80:22` a
    number, and compose does neither.
    """


for _kind in ("bool", "int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_kind}", _Loader.construct_yaml_str)


def _refuse(why: str) -> NoReturn:
    raise UsageError(
        f"This paste is a compose file, and {why}. Paste one vLLM service with its image, command "
        "and environment, or the server's `non-default args` line."
    ) from None  # a parser's error quotes the file, which may hold a secret


def as_command(pasted: str) -> str | None:
    """None if the text is no compose file, nor a service out of one."""
    text = textwrap.dedent(plain(pasted))
    if not re.search(r'\b(services|image)"?:', text):
        return None
    if _KUBERNETES.search(text) and not re.search(r"(?m)^services:", text):
        raise UsageError(
            "This paste is a Kubernetes manifest, which is not read. Paste the container's "
            "command with its variables in front, or the server's `non-default args` line."
        )
    if not _COMPOSE.search(text):
        return None
    services = _services(text)
    commands = {name: _command(service) for name, service in services.items()}
    chosen = [name for name in services if has_launcher(commands[name])]
    if not chosen:
        refuse_other_engines("\n".join(commands.values()))
        chosen = [name for name in services if re.search(r"\s--model[\s=]", commands[name])]
    if len(chosen) != 1:
        several = f"several of its services start vLLM ({', '.join(chosen)})"
        _refuse(several if chosen else "none of its services is seen to start vLLM")
    (name,) = chosen
    if unread := sorted({"extends", "configs", "volumes_from"} & services[name].keys()):
        _refuse(f"its vLLM service has `{unread[0]}`, which is not read")
    if not services[name].get("image"):
        _refuse("its vLLM service names no image")
    return commands[name]


def _services(text: str) -> dict[str, Service]:
    try:
        document = yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        _refuse(f"{f'line {mark.line + 1}' if mark else 'it'} is not valid YAML")
    if isinstance(document, dict):
        document = {"": document} if "image" in document else document.get("services", document)
    if not isinstance(document, dict):
        _refuse("it lists no services")
    return {str(name): own for name, own in document.items() if isinstance(own, dict)}


def _command(service: Service) -> str:
    entrypoint, words = (_words(service.get(key)) for key in ("entrypoint", "command"))
    options, whole = [*_options(service)], _script([*entrypoint, *words])
    if entrypoint and has_launcher(whole):
        options.append("--entrypoint ''")
    elif entrypoint:
        options.append(f"--entrypoint {_quoted(entrypoint[0])}")
        whole = _script([*entrypoint[1:], *words])
    image = _texts(service.get("image")) or ["<image>"]
    return " ".join(["docker run", *options, _quoted(image[0]), whole]).strip()


def _options(service: Service) -> Iterator[str]:
    if service.keys() & {"deploy", "gpus"}:
        yield "--gpus all"
    for key, option in _KEPT_OPTIONS.items():
        values = _listed(service.get(key))
        yield from (f"{option} {_quoted(value)}" for value in values if isinstance(value, str))
    yield from (f"-w {_quoted(folder)}" for folder in _texts(service.get("working_dir")))
    for file in _listed(service.get("env_file")):
        paths = _texts(file.get("path") if isinstance(file, dict) else file)
        yield from (f"--env-file {_quoted(path)}" for path in paths)
    for volume in _listed(service.get("volumes")):
        parts = [volume.get("source"), volume.get("target")] if isinstance(volume, dict) else volume
        yield f"-v {_quoted(':'.join(_texts(parts)))}"
    variables = service.get("environment")
    if isinstance(variables, dict):
        variables = ["=".join(_texts(list(pair))) for pair in variables.items()]
    for name, equals, value in (variable.partition("=") for variable in _texts(variables)):
        # With no value it takes the host's, which the paste does not hold.
        yield f"-e {_quoted(name)}={_quoted(value if equals else f'${name}')}"


def _listed(value: object) -> list[Any]:
    return [v for v in (value if isinstance(value, list) else [value]) if v is not None]


def _texts(value: object) -> list[str]:
    if not all(isinstance(text, str) for text in _listed(value)):
        _refuse("a list or a table stands where text should, perhaps JSON that lacks its quotes")
    return _listed(value)


def _words(command: object) -> list[str]:
    """Compose cuts a string as a shell would, but the end of a line only ends a word."""
    if not isinstance(command, str):
        return _texts(command)
    try:
        return shlex.split(re.sub(r"\\(\n| +(?=-))", " ", command))
    except ValueError:
        _refuse("a quote in a command is not closed")


def _script(words: list[str]) -> str:
    """The words as one line for a shell. The script of a `bash -c` is kept readable."""
    if len(words) < 2 or not re.fullmatch(r"-[le]*c", words[-2]):
        return " ".join(map(_quoted, words))
    script = words[-1].replace("$$", "$").strip()
    if len(shell.commands(script)) == 1:
        return re.sub(r"\s*\\?\n\s*", " ", re.sub(r"(?m)^\s*#.*|^exec ", "", script))
    quote = next((quote for quote in "'\"" if quote not in script), None)
    if quote is None and has_launcher(script):
        _refuse("its script has several commands and both kinds of quotes")
    return " ".join([*map(_quoted, words[:-1]), f"{quote or ''}{script}{quote or ''}"])


def _quoted(word: str) -> str:
    """A `${NAME}` stays open to expansion, and a flag stays apart from its value."""
    flag = shell.FLAG.match(word)
    if flag and flag.end() < len(word):
        return f"{flag[0]}={_quoted(word[flag.end() + 1 :])}"
    if "$" not in word:
        return shlex.quote(word)
    return '"' + re.sub(r'(["\\])', r"\\\1", word) + '"'
