"""Write a file so that a full disk or an interrupt leaves the old one untouched."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Union

from workbench.base.errors import UsageError, one_line

PathLike = Union[str, "os.PathLike[str]"]
_DIGEST_SAMPLES = 64
_SAMPLE_BYTES = 4096


def writable(path: PathLike) -> Path:
    """Check a destination before the long run that will fill it."""
    target = Path(path).expanduser()
    if target.is_dir():
        raise UsageError(f"Cannot write {target}: it is a folder. Name a file.")
    folder = next(p for p in target.absolute().parents if p.exists())
    if not folder.is_dir() or not os.access(target if _is_stream(target) else folder, os.W_OK):
        raise UsageError(f"Cannot write {target}: {folder} is not a writable folder. Pick another.")
    return target


def _is_stream(path: Path) -> bool:
    """A device or a pipe, such as /dev/stdout, which a rename would destroy."""
    return path.exists() and not path.is_file()


@contextmanager
def reporting_full_disk(target: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(
            f"Cannot write {target}: {error.strerror or error}. Free some space or pick another "
            "path; a file already there is unchanged."
        ) from error


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a temporary file that takes the place of `path` once it is complete."""
    target = writable(path)
    with reporting_full_disk(target):
        if _is_stream(target):
            with target.open("wb") as file:
                yield file
            return
        final = target.resolve()
        final.parent.mkdir(parents=True, exist_ok=True)
        partial = final.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                yield file
                file.flush()
                _sync_if_replacing(file, final)
            os.replace(partial, final)
        finally:
            partial.unlink(missing_ok=True)


def _sync_if_replacing(file: BinaryIO, target: Path) -> None:
    """Waiting for the disk is worth it only where there is an old file to lose."""
    if target.exists() and target.stat().st_size:
        os.fsync(file.fileno())


def move(source: Path, path: PathLike) -> None:
    """Put a finished file in the place of `path`, by renaming it where that is possible."""
    target = writable(path).resolve()
    with reporting_full_disk(target), source.open("rb") as finished:
        if not _is_stream(target):
            _sync_if_replacing(finished, target)
            with suppress(OSError):  # another file system, or a folder that is not there yet
                return os.replace(source, target)
        with replacing(path) as file:
            shutil.copyfileobj(finished, file, 2**22)


def move_to_temporary(source: Path) -> Path:
    """Move a file to a new name in the temporary folder, where only its owner can read it."""
    # Not mkstemp's name: to rename over a file, even an empty one, ext4 first writes all data out.
    target = Path(tempfile.gettempdir()) / f"workbench-{uuid.uuid4().hex}{source.suffix}"
    source.chmod(0o600)
    move(source, target)
    target.chmod(0o600)  # a copy from another file system has the default mode
    return target


def stamp(path: PathLike) -> tuple[int, ...]:
    """Changes when the file does. The change time is there because a copy can put the modification
    time back.
    """
    try:
        status = os.stat(path)
    except FileNotFoundError:  # a dangling link
        return ()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def sampled_digest(paths: Iterable[Path]) -> str:
    """A digest of evenly spaced samples of some large files."""
    digest = hashlib.sha256()
    for path in paths:
        size = path.stat().st_size
        digest.update(str(size).encode())
        with path.open("rb") as file:
            for sample in range(_DIGEST_SAMPLES):
                file.seek(size * sample // _DIGEST_SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]


def write_text(path: PathLike, text: str) -> Path:
    with replacing(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))
    return Path(path).expanduser()


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot read {path} ({one_line(error)}). Download it again.") from None
    if not isinstance(data, dict):
        raise UsageError(f"{path} is not a JSON object. Download it again.")
    return data


def cache_is_off() -> bool:
    return os.environ.get("WORKBENCH_CACHE", "").lower() == "off"


def cache_home() -> Path:
    """Installed releases are kept here even if the trace cache is off."""
    chosen = os.environ.get("WORKBENCH_CACHE")
    if chosen and not cache_is_off():
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "numerics-workbench"
