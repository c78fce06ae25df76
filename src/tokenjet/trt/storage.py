"""A program's file: a preamble, a MessagePack header, raw tensors, and a CRC-32 of them all."""

import contextlib
import json
import os
import secrets
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import torch
from torch.utils import _pytree as pytree

from tokenjet.trt.errors import TensorRTError
from tokenjet.trt.fallback import find_op
from tokenjet.trt.library import dtype_name, named_dtype, trt
from tokenjet.trt.plan import Call, Plan

FORMAT_VERSION = 1
_MAGIC = b"tokenjet-trt"
_PREAMBLE = struct.Struct("<12sIQQ")  # magic, format version, header bytes, file bytes
_CHECKSUM = struct.Struct("<I")
_CHUNK_BYTES = 1 << 24


@dataclass(frozen=True, slots=True)
class Contents:
    """All that there is to a program."""

    plan: Plan
    tensors: dict[str, torch.Tensor]
    in_spec: pytree.TreeSpec
    out_spec: pytree.TreeSpec


class _Block(msgspec.Struct, array_like=True):
    names: list[str]  # several, for tied weights
    dtype: str
    shape: list[int]


class _Header(msgspec.Struct):
    tensorrt: str
    plan: Plan
    in_spec: str
    out_spec: str
    blocks: list[_Block]


def write(path: Path, contents: Contents) -> None:
    blocks: dict[Any, tuple[_Block, torch.Tensor]] = {}
    for name, tensor in contents.tensors.items():
        key = (tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        block = _Block([], dtype_name(tensor.dtype), list(tensor.shape))
        blocks.setdefault(key, (block, tensor))[0].names.append(name)
    specs = _dump_spec(contents.in_spec), _dump_spec(_without_named_tuples(contents.out_spec))
    header = msgspec.msgpack.encode(
        _Header(trt.__version__, contents.plan, *specs, [block for block, _ in blocks.values()])
    )
    data_bytes = sum(tensor.nbytes for _, tensor in blocks.values())
    file_bytes = _PREAMBLE.size + len(header) + data_bytes + _CHECKSUM.size

    def pieces() -> Iterator[Any]:
        yield _PREAMBLE.pack(_MAGIC, FORMAT_VERSION, len(header), file_bytes) + header
        yield from (_memory(tensor.cpu().contiguous()) for _, tensor in blocks.values())

    path = path.resolve()  # a link keeps pointing at the program
    if path.exists() and not path.is_file():
        raise TensorRTError(f"{path} is not a regular file. Save the program to one.")
    partial = path.parent / f".{path.name}.{secrets.token_hex(4)}"
    try:
        with partial.open("xb") as file:
            try:
                checksum = 0
                for piece in pieces():
                    file.write(piece)
                    checksum = zlib.crc32(piece, checksum)
                file.write(_CHECKSUM.pack(checksum))
                file.flush()
                os.fsync(file.fileno())
                file.close()
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
    except OSError as error:
        raise TensorRTError(
            f"Cannot write {path}: {error.strerror}. Choose a file in a writable folder with room."
        ) from None


def read(path: Path) -> Contents:
    try:
        with path.open("rb") as file:
            header = _read_header(file, path)
            tensors = {}
            for block in header.blocks:
                tensor = torch.empty(block.shape, dtype=named_dtype(block.dtype))
                if file.readinto(_memory(tensor)) != tensor.nbytes:
                    raise _damaged(path, "it ends inside a tensor")
                tensors.update(dict.fromkeys(block.names, tensor))
    except OSError as error:
        raise TensorRTError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise _damaged(path, f"its header is invalid ({error})") from None
    for step in header.plan.steps:
        if isinstance(step, Call):
            find_op(step.op)
    return Contents(header.plan, tensors, _load_spec(header.in_spec), _load_spec(header.out_spec))


def _read_header(file: BinaryIO, path: Path) -> _Header:
    """Checks the whole file, and leaves it at the first tensor."""
    preamble = file.read(_PREAMBLE.size)
    if not preamble.startswith(_MAGIC):
        raise TensorRTError(
            f"{path} is not a tokenjet TensorRT program, or its start is damaged. "
            "Make one with `tokenjet export` or Program.save()."
        )
    if len(preamble) < _PREAMBLE.size:
        raise _damaged(path, f"it has only {len(preamble)} bytes")
    _, version, header_bytes, file_bytes = _PREAMBLE.unpack(preamble)
    if version != FORMAT_VERSION:
        raise TensorRTError(
            f"{path} has format version {version}, and this tokenjet reads {FORMAT_VERSION}. "
            "Compile it again, or use the tokenjet that saved it."
        )
    if (found := os.fstat(file.fileno()).st_size) != file_bytes:
        raise _damaged(path, f"it has {found:,} bytes and should have {file_bytes:,}")
    checksum, end = zlib.crc32(preamble), file_bytes - _CHECKSUM.size
    for start in range(_PREAMBLE.size, end, _CHUNK_BYTES):
        checksum = zlib.crc32(file.read(min(_CHUNK_BYTES, end - start)), checksum)
    if file.read() != _CHECKSUM.pack(checksum):
        raise _damaged(path, "its checksum does not match")
    file.seek(_PREAMBLE.size)
    header = msgspec.msgpack.decode(file.read(min(header_bytes, file_bytes)), type=_Header)
    if header.tensorrt != trt.__version__:
        raise TensorRTError(
            f"{path} was built with TensorRT for RTX {header.tensorrt}, and {trt.__version__} is "
            f"installed. Compile it again, or install tensorrt-rtx=={header.tensorrt}."
        )
    return header


def _damaged(path: Path, detail: str) -> TensorRTError:
    return TensorRTError(f"{path} is damaged: {detail}. Copy it again, or compile it again.")


def _memory(tensor: torch.Tensor) -> memoryview:
    if not tensor.numel():
        return memoryview(bytearray())
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data


def _without_named_tuples(spec: pytree.TreeSpec) -> pytree.TreeSpec:
    """Their classes, such as that of `topk`'s result, have no name that could be stored."""

    def is_named(x: Any) -> bool:
        return isinstance(x, tuple) and type(x) is not tuple

    def plain(tree: Any) -> Any:
        return pytree.tree_map(
            lambda x: tuple(map(plain, x)) if is_named(x) else x, tree, is_leaf=is_named
        )

    return pytree.tree_structure(plain(spec.unflatten([0] * spec.num_leaves)))


def _dump_spec(spec: pytree.TreeSpec) -> str:
    try:
        text = pytree.treespec_dumps(spec)
    except (NotImplementedError, TypeError) as error:
        raise TensorRTError(
            f"The arguments or results are in a container that cannot be saved ({error}). "
            "Use tuples, lists and dicts."
        ) from None
    _refuse_imports(json.loads(text))
    return text


def _load_spec(text: str) -> pytree.TreeSpec:
    _refuse_imports(json.loads(text))
    try:
        return pytree.treespec_loads(text)
    except NotImplementedError as error:
        raise TensorRTError(
            f"The program's arguments or results are of an unknown type ({error}). "
            "Import what defines it first."
        ) from None


def _refuse_imports(item: Any) -> None:
    """PyTorch restores a defaultdict or an enum by importing a module that the text names."""
    if isinstance(item, str) and item.lstrip()[:1] in ("[", "{", '"'):
        with contextlib.suppress(ValueError):
            _refuse_imports(json.loads(item))  # a container's keys are JSON within the JSON
    elif isinstance(item, dict) and {"__enum__", "default_factory_module"} & item.keys():
        raise TensorRTError(
            "A saved program cannot take or return a defaultdict, or a dict with enum keys. "
            "Use plain dicts with string keys."
        )
    elif isinstance(item, list | dict):
        for child in item.values() if isinstance(item, dict) else item:
            _refuse_imports(child)
