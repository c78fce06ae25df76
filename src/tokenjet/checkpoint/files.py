"""Find and read the tensors in safetensors files, a few rows at a time."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from io import BufferedReader
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tokenjet.core.errors import CheckpointError
from tokenjet.quant.stored import Share

DTYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F64": torch.float64,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
    "I8": torch.int8,
    "I32": torch.int32,
    "I64": torch.int64,
}
# How multimodal files name their text model, which then goes by the names of a plain one.
_TEXT_MODEL = re.compile(r"^(model\.)?language_model\.(?!lm_head)(model\.)?")
_PACKED_STACK = re.compile(r"(.*\.experts)\.(gate_up|down)_proj_(packed|scale)")
_LARGEST_HEADER = 100 << 20
_REMEDY = "Download or copy it again."
_CHUNK_BYTES = 4 << 20


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """Where one tensor lies."""

    name: str
    path: Path
    offset: int
    size_bytes: int
    type_name: str
    shape: tuple[int, ...]

    @property
    def dtype(self) -> torch.dtype:
        if self.type_name not in DTYPES:
            raise CheckpointError(
                f"Tensor {self.name} is stored as {self.type_name}, which is not supported. "
                "Use a checkpoint in bfloat16, float16, float32, FP8 (e4m3) or a 4-bit format."
            )
        return DTYPES[self.type_name]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def read(self, rows: range | None = None, buffer: Tensor | None = None) -> Tensor:
        """These rows, or the whole tensor; in `buffer`, if there is one and it is large enough."""
        shape = self.shape if rows is None else (len(rows), *self.shape[1:])
        size = math.prod(shape) * self.dtype.itemsize
        if buffer is None or len(buffer) < size:
            buffer = torch.empty(size, dtype=torch.uint8)
        buffer = buffer[:size]
        with self.path.open("rb") as file:
            self._fill(file, buffer.numpy().data, rows.start if rows else 0)
        return buffer.view(self.dtype).view(shape)

    def _fill(self, file: BufferedReader, target: memoryview, first_row: int = 0) -> None:
        file.seek(self.offset + first_row * self.row_bytes)
        if file.readinto(target) != len(target):
            raise CheckpointError(f"{self.path} is cut off inside {self.name}. {_REMEDY}")

    def cut(self, dim: int, share: Share | None, parts: int = 1) -> "StoredTensor":
        """`share` of `dim`. Past the first, `dim` may hold equal `parts`; each gives its share."""
        if share is None:
            return self
        shape = (*self.shape[:dim], parts * share.size, *self.shape[dim + 1 :])
        size_bytes = math.prod(shape) * self.dtype.itemsize
        place = self.name, self.path, self.offset, size_bytes, self.type_name, shape
        return _Slice(*place, self, dim, share, parts)

    def equals(self, other: "StoredTensor", rounded: bool = False) -> bool:
        """Whether both hold the same values, or would if not `rounded` to bfloat16 or float16."""
        rtol, atol = (2**-8, 2**-24) if rounded else (0, 0)
        if self.shape != other.shape or not self.shape:
            return self.shape == other.shape and self.read().equal(other.read())
        step = max(_CHUNK_BYTES // max(self.row_bytes, 1), 1)
        buffers = torch.empty(2, _CHUNK_BYTES, dtype=torch.uint8)
        for first in range(0, self.shape[0], step):
            rows = range(first, min(first + step, self.shape[0]))
            ours, theirs = self.read(rows, buffers[0]), other.read(rows, buffers[1])
            same_bytes = ours.dtype == theirs.dtype and np.array_equal(
                ours.view(torch.uint8).numpy(), theirs.view(torch.uint8).numpy()
            )
            if not (same_bytes or theirs.double().allclose(ours.double(), rtol, atol)):
                return False
        return True


@dataclass(frozen=True, slots=True)
class _Slice(StoredTensor):
    """Reads as if only the slice were stored."""

    whole: StoredTensor
    dim: int
    share: Share
    parts: int

    def read(self, rows: range | None = None, buffer: Tensor | None = None) -> Tensor:
        whole, dim, start = self.whole, self.dim, self.share.start
        rows = range(self.shape[0]) if rows is None else rows
        if dim == 0 and start + rows.stop <= whole.shape[0]:
            return whole.read(range(start + rows.start, start + rows.stop), buffer)
        size = len(rows) * self.row_bytes
        if buffer is None or len(buffer) < size:
            buffer = torch.empty(size, dtype=torch.uint8)
        # The slice lies in many short runs. A mapping touches only their pages, with no call each.
        run = math.prod(whole.shape[dim + 1 :]) * self.dtype.itemsize
        layout = *whole.shape[:dim], self.parts, whole.shape[dim] // self.parts, run
        source = np.memmap(whole.path, np.uint8, "r", whole.offset, layout).view(np.ndarray)
        if dim == 0:
            start, length = start + rows.start, len(rows)
        else:
            source, length = source[rows.start : rows.stop], self.share.size
        source = source[..., start : start + length, :]
        target = buffer[:size].numpy().reshape(*source.shape[:-2], length, run)
        target[..., : source.shape[-2], :] = source
        target[..., source.shape[-2] :, :] = 0
        return buffer[:size].view(self.dtype).view(len(rows), *self.shape[1:])


def read_together(batch: Sequence[StoredTensor], buffer: Tensor) -> Tensor:
    """Tensors of one file, type and width, one under another in `buffer`."""
    first, space, end = batch[0], buffer.numpy().data, 0
    with first.path.open("rb") as file:
        for stored in batch:
            stored._fill(file, space[end : end + stored.size_bytes])
            end += stored.size_bytes
    return buffer[:end].view(first.dtype).view(-1, *first.shape[1:])


def plain_name(name: str) -> str:
    name = _TEXT_MODEL.sub("model.", name).replace("language_model.lm_head", "lm_head")
    return name.replace(".moe.experts.", ".experts.")  # vLLM's name, in some files of Gemma 4


def list_tensors(path: Path) -> Iterable[StoredTensor]:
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
            found.append(StoredTensor(name, path, at, end - begin, str(entry["dtype"]), shape))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CheckpointError(f"{path} has a damaged header ({error}). {_REMEDY}") from None
    needed = max((stored.offset + stored.size_bytes for stored in found), default=0)
    if needed > file_bytes:
        raise CheckpointError(
            f"{path} is cut off: it has {file_bytes:,} of {needed:,} bytes. {_REMEDY}"
        )
    return found


def _unstack(stored: StoredTensor) -> Iterator[StoredTensor]:
    """Some files of compressed-tensors hold a layer's packed experts as `[experts, out, any]`."""
    match = _PACKED_STACK.fullmatch(stored.name)
    if not (
        match and len(stored.shape) == 3 and stored.size_bytes and type(stored) is StoredTensor
    ):
        yield stored
        return
    (experts, rows, columns), kinds = stored.shape, match[2].split("_")
    for i in range(count := experts * len(kinds)):
        name = f"{match[1]}.{i // len(kinds)}.{kinds[i % len(kinds)]}_proj.weight_{match[3]}"
        size, shape = stored.size_bytes // count, (rows // len(kinds), columns)
        yield replace(
            stored, name=name, offset=stored.offset + i * size, size_bytes=size, shape=shape
        )


class TensorFiles:
    """The tensors of a checkpoint, by name."""

    def __init__(self, sources: Iterable[Path | StoredTensor]) -> None:
        each = (list_tensors(one) if isinstance(one, Path) else [one] for one in sources)
        listed = [part for tensors in each for stored in tensors for part in _unstack(stored)]
        # A base model is saved without the prefix that it has under a head.
        bare = any(stored.name.startswith("layers.") for stored in listed)
        self._stored: dict[str, StoredTensor] = {}
        self._used: set[str] = set()
        for stored in listed:
            name = "model." * (bare and not stored.name.startswith("lm_head.")) + stored.name
            name = plain_name(name)
            first = self._stored.setdefault(name, stored)
            if first is not stored and not first.equals(stored):
                raise CheckpointError(
                    f"{first.path} and {stored.path} hold different values of {name}. "
                    "Check that the files belong together."
                )

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def find(self, name: str, shape: tuple[int, ...] | None = None) -> StoredTensor:
        """The tensor, which now counts as used."""
        if name not in self._stored:
            stem = name.removesuffix(".weight")
            for packed in (f"{stem}.qweight", f"{stem}.weight_packed"):
                if packed in self._stored:
                    raise _undeclared(f"{packed} is packed")
            raise CheckpointError(self._lacks(name))
        stored = self._stored[name]
        self._used.add(name)
        if shape is not None and stored.shape != shape:
            raise CheckpointError(
                f"Tensor {name} has shape {list(stored.shape)}, but config.json calls for "
                f"{list(shape)}. Check that the config and the weights belong together."
            )
        if math.prod(stored.shape) * stored.dtype.itemsize != stored.size_bytes:
            raise CheckpointError(f"{stored.path} gives {name} the wrong size. {_REMEDY}")
        return stored

    def _lacks(self, name: str) -> str:
        return (
            f"The checkpoint has no tensor {name}, which its config.json calls for. "
            "Check that the config and the weights belong together, and that all are there."
        )

    def find_plain(self, name: str, *shape: int) -> StoredTensor:
        """A tensor that must not be quantized."""
        stored = self.find(name, shape)
        if stored.dtype.itemsize == 1 or not stored.dtype.is_floating_point:
            raise _undeclared(f"{name} is stored as {stored.type_name}")
        return stored

    def refuse_unused(self, spares: Sequence[str]) -> None:
        """Call it once the model has found its tensors: one left over may be meant to count."""
        unused = sorted(
            stored.name
            for name, stored in self._stored.items()
            if name not in self._used and not _is_spare(stored, spares)
        )
        if unused:
            more = f" and {len(unused) - 3:,} more" * (len(unused) > 3)
            raise CheckpointError(
                f"The checkpoint holds {', '.join(unused[:3])}{more}, which its config.json does "
                "not call for. Check that the config and the weights belong together, or remove "
                "tensors that the model does not need."
            )


def _undeclared(fact: str) -> CheckpointError:
    return CheckpointError(
        f"Tensor {fact}, a quantization that config.json does not declare for it or that is not "
        "supported there. Restore the config's quantization_config, or use a checkpoint that keeps "
        "it in 16 or 32 bits."
    )


def _is_spare(stored: StoredTensor, spares: Sequence[str]) -> bool:
    if any(re.search(pattern, stored.name) for pattern in spares):
        return True
    # Some exporters store a symmetric format's zeros, and AutoGPTQ a bias of zeros for each layer.
    return stored.name.endswith(("_zero_point", ".bias")) and not stored.read().float().any()
