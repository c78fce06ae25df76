"""Find and read the tensors in safetensors files, a few rows at a time."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tokenjet.core.errors import CheckpointError

_DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
}
_LARGEST_HEADER = 100 << 20
_REMEDY = "Download or copy it again."


@dataclass(frozen=True, slots=True)
class Stored:
    """Where one tensor lies."""

    name: str
    path: Path
    offset: int
    size_bytes: int
    type_name: str
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        if self.type_name not in _DTYPES:
            raise CheckpointError(
                f"Tensor {self.name} is stored as {self.type_name}, which is not supported. "
                "Use a checkpoint in bfloat16, float16, float32, FP8 (e4m3) or MXFP4."
            )
        return _DTYPES[self.type_name]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def read(self, rows: range | None = None, buffer: Tensor | None = None) -> Tensor:
        """These rows, or the whole tensor; in `buffer`, if there is one and it is large enough."""
        shape = self.shape if rows is None else (len(rows), *self.shape[1:])
        size = math.prod(shape) * self.dtype.itemsize
        if buffer is None or len(buffer) < size:
            buffer = torch.empty(size, dtype=torch.uint8)
        with self.path.open("rb") as file:
            file.seek(self.offset + (rows.start * self.row_bytes if rows else 0))
            if file.readinto(buffer[:size].numpy().data) != size:
                raise CheckpointError(f"{self.path} is cut off inside {self.name}. {_REMEDY}")
        return buffer[:size].view(self.dtype).view(shape)


def _list_tensors(path: Path) -> Iterable[Stored]:
    file_bytes = path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        header_bytes = int.from_bytes(start, "little")
        if start == b"version ":
            raise CheckpointError(f"{path} is a Git LFS pointer, not weights. Run `git lfs pull`.")
        if header_bytes > min(file_bytes - 8, _LARGEST_HEADER):
            raise CheckpointError(f"{path} is cut off, or is not a safetensors file. {_REMEDY}")
        header = file.read(header_bytes)
    try:
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        found = []
        for name, entry in entries.items():
            (begin, end), shape = entry["data_offsets"], tuple(entry["shape"])
            if not all(type(n) is int and n >= 0 for n in (begin, end, end - begin, *shape)):
                raise ValueError(f"{name} has a bad shape or offset")
            at = 8 + header_bytes + begin
            found.append(Stored(name, path, at, end - begin, str(entry["dtype"]), shape))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{path} has a damaged header ({error}). {_REMEDY}") from None
    needed = max((stored.offset + stored.size_bytes for stored in found), default=0)
    if needed > file_bytes:
        raise CheckpointError(
            f"{path} is cut off: it has {file_bytes:,} of {needed:,} bytes. {_REMEDY}"
        )
    return found


class TensorFiles:
    """The tensors of a checkpoint, by name."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._stored = {stored.name: stored for path in paths for stored in _list_tensors(path)}

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def find(self, name: str, shape: tuple[int, ...] | None = None) -> Stored:
        if name not in self._stored:
            raise CheckpointError(
                f"The checkpoint has no tensor {name}, which its config.json calls for. "
                "Check that the config and the weights belong together, and that all are there."
            )
        stored = self._stored[name]
        if shape is not None and stored.shape != shape:
            raise CheckpointError(
                f"Tensor {name} has shape {list(stored.shape)}, but config.json calls for "
                f"{list(shape)}. Check that the config and the weights belong together."
            )
        if math.prod(stored.shape) * stored.dtype.itemsize != stored.size_bytes:
            raise CheckpointError(f"{stored.path} gives {name} the wrong size. {_REMEDY}")
        return stored

    def first(self, *names: str) -> Stored | None:
        """The first of these spellings that the checkpoint has."""
        return next((self.find(name) for name in names if name in self), None)
