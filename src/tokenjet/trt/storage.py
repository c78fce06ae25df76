"""A program's file: a preamble, a MessagePack header, raw tensors, and a CRC-32 of them all."""

import contextlib
import json
import math
import os
import secrets
import struct
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, BinaryIO

import msgspec
import torch
from torch.utils import _pytree as pytree

from tokenjet.trt.consistency import check_plan
from tokenjet.trt.errors import TensorRTError
from tokenjet.trt.fallback import find_op
from tokenjet.trt.library import dtype_name, named_dtype, trt
from tokenjet.trt.plan import Call, Plan

FORMAT_VERSION = 1
_MAGIC = b"tokenjet-trt"
_PREAMBLE = struct.Struct("<12sIQQ")  # magic, format version, header bytes, file bytes
_CHECKSUM = struct.Struct("<I")
_CHUNK_BYTES = 1 << 24
# What often arrives in a program's place, by its first bytes.
_LOOKALIKES = {
    b"version https://git-lfs": "a Git LFS pointer. Fetch the program with `git lfs pull`",
    b"\x1f\x8b": "compressed with gzip. Unpack it first",
    b"PK\x03\x04": "a zip archive. Unpack it, or if PyTorch saved it, compile the model in it",
}
_QUANTIZED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)


@dataclass(frozen=True, slots=True)
class Contents:
    """All that there is to a program."""

    plan: Plan
    tensors: dict[str, torch.Tensor]
    in_spec: pytree.TreeSpec
    out_spec: pytree.TreeSpec


class _Block(msgspec.Struct, array_like=True, forbid_unknown_fields=True):
    names: list[str]  # several, for tied weights
    dtype: str
    shape: list[Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]]


class _Header(msgspec.Struct, forbid_unknown_fields=True):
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
    with _open(path) as file:
        try:
            header = _read_header(file, path)
            tensors = _read_tensors(file, path, header.blocks)
            for step in header.plan.steps:
                if isinstance(step, Call):
                    find_op(step.op)
            check_plan(header.plan, tensors)
            specs = _load_spec(header.in_spec), _load_spec(header.out_spec)
            _check_specs(header.plan, *specs)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            raise TensorRTError(
                f"{path} is damaged: its header is invalid ({error}). Its checksum matches, so "
                "it was written that way. Compile it again."
            ) from None
    return Contents(header.plan, tensors, *specs)


@contextlib.contextmanager
def _open(path: Path) -> Iterator[BinaryIO]:
    if "\0" in str(path):
        raise TensorRTError(f"Cannot read {str(path)!r}: it has a NUL character. Check the path.")
    try:
        if path.exists() and not path.is_file():  # opening a pipe waits for a writer
            raise TensorRTError(
                f"Cannot read {path}: it is not a regular file. Pass the program's file on disk."
            )
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise TensorRTError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _read_header(file: BinaryIO, path: Path) -> _Header:
    """Checks the whole file, and leaves it at the first tensor."""
    preamble = file.read(_PREAMBLE.size)
    if not preamble:
        raise _damaged(path, "it is empty")
    for start_bytes, what in _LOOKALIKES.items():
        if preamble.startswith(start_bytes):
            raise TensorRTError(f"{path} is {what}.")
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


def _read_tensors(file: BinaryIO, path: Path, blocks: list[_Block]) -> dict[str, torch.Tensor]:
    found = os.fstat(file.fileno()).st_size - file.tell() - _CHECKSUM.size
    listed = sum(math.prod(block.shape) * named_dtype(block.dtype).itemsize for block in blocks)
    if listed != found:  # or every tensor after the wrong one would be read from the wrong place
        raise ValueError(f"it lists {listed:,} bytes of tensors, and the file has {found:,}")
    tensors = {}
    for block in blocks:
        dtype = named_dtype(block.dtype)
        # A quantized tensor is more than its bytes. An empty one's strides can overflow.
        if dtype in _QUANTIZED or math.prod(filter(None, block.shape)) >= 2**63:
            raise ValueError(f"a file cannot hold a {block.dtype} tensor of shape {block.shape}")
        tensor = torch.empty(block.shape, dtype=dtype)
        if file.readinto(_memory(tensor)) != tensor.nbytes:  # type: ignore[attr-defined]
            raise _damaged(path, "it ends inside a tensor")
        for name in block.names:
            if name in tensors:
                raise ValueError(f"it has two tensors named {name!r}")
            tensors[name] = tensor
    return tensors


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
        return _with_keys_restored(pytree.treespec_loads(text))
    except NotImplementedError as error:
        raise TensorRTError(
            f"The program's arguments or results are of an unknown type ({error}). "
            "Import what defines it first."
        ) from None
    except (LookupError, TypeError, AssertionError) as error:
        raise ValueError(f"a container of arguments or results is malformed: {error!r}") from None


def _with_keys_restored(spec: pytree.TreeSpec) -> pytree.TreeSpec:
    """JSON turns a dict key that is a tuple into a list."""

    def key(item: Any) -> Any:
        return tuple(map(key, item)) if isinstance(item, list) else item

    if spec.is_leaf():
        return spec
    context = spec.context
    if spec.type in (dict, OrderedDict):
        context = list(map(key, context))
        if not len(set(context)) == len(context) == spec.num_children:
            raise ValueError(f"a dict of {spec.num_children} entries has the keys {context}")
    return pytree.TreeSpec(spec.type, context, list(map(_with_keys_restored, spec.children())))


def _check_specs(plan: Plan, in_spec: pytree.TreeSpec, out_spec: pytree.TreeSpec) -> None:
    if [each.type for each in (in_spec, *in_spec.children())] != [tuple, tuple, dict]:
        raise ValueError("its arguments are not divided into positional and named ones")
    for what, spec, count in (
        ("arguments", in_spec, len(plan.signature.inputs)),
        ("results", out_spec, len(plan.outputs)),
    ):
        if spec.num_leaves != count:
            raise ValueError(f"it has {count} {what}, and containers for {spec.num_leaves}")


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
