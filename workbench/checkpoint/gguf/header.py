"""A GGUF file's metadata, and where each of its tensors lies. A split file counts as one."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from workbench.base.errors import UsageError, one_line

MAGIC = b"GGUF"
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_LONGEST_LIST = 1024  # of a longer one, such as the merges, only the length is kept


class Info(NamedTuple):
    part: int  # of a split file
    offset: int
    type: str  # as ggml names it: F16, Q4_K
    shape: list[int]  # in torch's order


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    lengths: dict[str, int]  # of the lists among them
    tensors: dict[str, Info]
    tokens: list[str] = field(default_factory=list)

    @property
    def architecture(self) -> str:
        return str(self.metadata.get("general.architecture"))

    def own(self, key: str, default: Any = None) -> Any:
        """One of the keys that start with the architecture's name."""
        return self.metadata.get(f"{self.architecture}.{key}", default)


def is_gguf(path: Path) -> bool:
    """Ollama's files have no suffix."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return path.suffix.lower() == ".gguf" or file.read(len(MAGIC)) == MAGIC


def parts_of(path: Path) -> list[Path]:
    """All files of a split model, whichever of them is named."""
    split = _SPLIT.fullmatch(path.name)
    if split is None:
        return [path]
    numbers = range(1, max(int(split[2]), 1) + 1)
    return [path.with_name(f"{split[1]}-{n:05d}-of-{split[2]}.gguf") for n in numbers]


def open_reader(path: Path) -> Any:
    from gguf import GGUFReader

    class Reader(GGUFReader):  # type: ignore[misc]
        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            """Past the end of the file, the library would go on for as long as a count says."""
            values = super()._get(offset, dtype, count, override_order)
            if len(values) < count:
                raise EOFError
            return values

    if not path.exists():
        raise UsageError(f"{path.name}, a part of this GGUF model, is missing. Download it.")
    try:
        reader = Reader(path)
    except EOFError:
        raise UsageError(f"{path.name} is cut short, or damaged. Download it again.") from None
    except (ValueError, KeyError, IndexError, OverflowError, RecursionError, OSError) as error:
        raise UsageError(
            f"Cannot read {path.name} as a GGUF file ({one_line(error, 120)}). Download it again; "
            "or, if it has a new block type, upgrade the gguf package."
        ) from None
    if reader.byte_order != "I":
        raise UsageError(f"{path.name} is for a machine of the other byte order.")
    return reader


def read_header(paths: list[Path]) -> Header:
    header = Header({}, {}, {})
    for part, path in enumerate(paths):
        reader = open_reader(path)
        for key, stored in reader.fields.items() if part == 0 else ():
            if stored.types[0].name == "ARRAY":
                header.lengths[key] = len(stored.data)
            if key == "tokenizer.ggml.tokens":
                each = (stored.parts[n].tobytes() for n in stored.data)
                header.tokens.extend(token.decode(errors="replace") for token in each)
            elif len(stored.data) <= _LONGEST_LIST:
                header.metadata[key] = _value(stored, path)
        for tensor in reader.tensors:
            shape = tensor.shape.tolist()[::-1]
            info = Info(part, int(tensor.data_offset), tensor.tensor_type.name, shape)
            header.tensors[tensor.name] = info
    if (count := header.metadata.get("split.count") or 1) != len(paths):
        raise UsageError(
            f"{paths[0].name} is one of {count} parts. Keep them in one folder, under names that "
            "end as in -00001-of-00002.gguf."
        )
    return header


def _value(stored: Any, path: Path) -> Any:
    if stored.types[0].name == "FLOAT32":  # 1e-05, and not 9.999999747e-06
        return float(str(stored.parts[-1][0]))
    try:
        return stored.contents()
    except UnicodeDecodeError:
        raise UsageError(f"In {path.name}, {stored.name} is not text. Download it again.") from None
