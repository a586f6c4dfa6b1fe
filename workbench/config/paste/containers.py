"""Read the options of `docker run`: its image, and which of the host's files it mounts."""

from __future__ import annotations

import dataclasses
import posixpath
import re
from collections.abc import Iterator

from workbench.config.paste import shell
from workbench.config.paste import vocabulary as vllm
from workbench.config.paste.items import Item, Scan
from workbench.config.paste.shell import Word

VLLM_IMAGE = re.compile(r"(\S*/)?vllm[\w.-]*/vllm[\w.-]*([:@]\S+)?|(\S*/)?vllm-openai\S*")
_PROGRAMS = ("docker", "podman", "nerdctl")
_SWITCH = re.compile(
    r"-[ditPq]+|--(rmi?|privileged|init|detach|interactive|tty|read-only|publish-all|quiet|replace"
    r"|no-healthcheck|no-hosts|oom-kill-disable|sig-proxy|disable-content-trust|use-api-socket)"
)
_OPTION = re.compile(r"(--[^=]*|-.?)=?(.*)", re.DOTALL)
_CODE = re.compile(r"-packages\b|\.(py|so)\b")
_PLAIN_ENTRYPOINT = re.compile(r"|(\S*/)?(vllm|python[\d.]*|(ba)?sh|env)")
_WORKDIR = "/vllm-workspace"  # of vLLM's own image


@dataclasses.dataclass(frozen=True)
class _Mount:
    source: str
    target: str


def is_container(words: list[Word]) -> bool:
    return any(word.text in _PROGRAMS for word in words[:3])


def _options(words: list[Word]) -> tuple[list[tuple[str, str]], int]:
    """Each option with its value as typed, and the index of the image."""
    index = next((i + 1 for i, word in enumerate(words) if word.text in ("run", "exec")), 1)
    options = []
    while index < len(words) and (option := _OPTION.fullmatch(words[index].text)):
        name, value = option.groups()
        index += 1
        if name == option[0] and not _SWITCH.fullmatch(name) and index < len(words):
            value, index = words[index].text, index + 1
        options.append((name, value))
    return options, index


def after_image(words: list[Word]) -> int:
    return _options(words)[1] + 1


def read_container(words: list[Word], scan: Scan, variables: shell.Variables) -> None:
    """`words` end where vLLM's own begin. Those have been read into `scan`."""

    def text(typed: str) -> str:
        return shell.unquoted(typed, variables) or re.sub("[\"']", "", typed)

    typed, at = _options(words)
    options = [(name, text(value)) for name, value in typed]
    # An option that is not known to stand alone, or a `$FLAGS`, hides the image's place.
    images = [text(word.text) for word in words[at:]]
    scan.image = next(filter(VLLM_IMAGE.fullmatch, images), next(iter(images), "")).strip() or None
    scan.skipped.append("the container and its options")
    if images and images[0].strip() != scan.image:
        scan.unread.append(f"the options {' '.join(images)}")
    workdir = _WORKDIR
    for name, value in options:
        if name in ("-w", "--workdir"):
            workdir = value
        elif name == "--env-file" or (
            name == "--entrypoint" and not _PLAIN_ENTRYPOINT.fullmatch(value)
        ):
            scan.unread.append(f"{name} {value}")
    mounts = sorted(_mounts(options), key=lambda mount: -len(mount.target))
    models = [i.value for i in scan.items if i.value and vllm.canonical(i.name) == "model"]
    folders = tuple(posixpath.normpath(posixpath.join(workdir, model)) + "/" for model in models)
    scan.unread += [
        f"the mount {mount.source}:{mount.target}"
        for mount in mounts
        if _CODE.search(mount.target) or mount.target.startswith(folders)
    ]
    scan.items = [_on_the_host(item, mounts, workdir) for item in scan.items]


def _mounts(options: list[tuple[str, str]]) -> Iterator[_Mount]:
    for name, value in options:
        source = target = None
        if name in ("-v", "--volume") and (found := re.match(r"(.+):(/[^:]*)", value)):
            source, target = found.groups()
        elif name == "--mount":
            fields = dict(field.partition("=")[::2] for field in value.split(","))
            source = fields.get("source") or fields.get("src")
            target = fields.get("target") or fields.get("dst") or fields.get("destination")
        if source and target:
            is_named = re.fullmatch(r"\w[\w.-]*", source)  # it must not pass for a name on the hub
            yield _Mount(f"volume:{source}" if is_named else source, posixpath.normpath(target))


def _on_the_host(item: Item, mounts: list[_Mount], workdir: str) -> Item:
    """Two containers may have different files under one path. The deepest mount comes first."""
    if not item.value or (item.variable and item.name != "LLAMA_ARG_MODEL"):
        return item
    path = posixpath.normpath(posixpath.join(workdir, item.value))
    for mount in mounts:
        is_a_path = item.value[0] in "/." or mount.target.startswith(f"{workdir}/")
        if is_a_path and f"{path}/".startswith(f"{mount.target}/"):
            rest = path.removeprefix(mount.target)
            return dataclasses.replace(item, value=(mount.source.rstrip("/") + rest) or "/")
    return item
