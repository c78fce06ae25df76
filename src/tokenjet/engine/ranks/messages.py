"""What rank 0 and its workers tell each other. It is typed MessagePack, and never a pickle."""

import struct
import zlib
from dataclasses import fields
from typing import Any

import msgspec
import numpy as np

from tokenjet.core.params import SamplingParams
from tokenjet.core.step import Admission, StepPlan, StepResult, TokenMasks

_DTYPES = {"int32": np.int32, "bool": np.bool_}
# Stop strings, outputs and grammars are dealt with on rank 0.
_SENT_PARAMS = [
    field.name
    for field in fields(SamplingParams)
    if field.name not in ("stop", "output_kind", "structured_outputs")
]

Array = tuple[str, tuple[int, ...], bytes]


class Start(msgspec.Struct, tag=True):
    settings: dict[str, Any]  # rank 0's, with its device and dtype resolved
    folder: bytes  # of the model, on rank 0's host
    address: str | None  # rank 0's, as other hosts see it; None if there is one host
    threads: int | None  # for each rank; None leaves them as they are
    retune: bool | None  # None: run steps, and do not tune


class Forward(msgspec.Struct, tag=True):
    arrays: dict[str, Array]
    admissions: list[dict[str, Any]]
    numbers: dict[str, Any]

    @staticmethod
    def of(plan: StepPlan) -> "Forward":
        values = _values(plan)
        admissions = [
            _values(admission)
            | {
                "token_ids": _pack(admission.token_ids),
                "params": {name: getattr(admission.params, name) for name in _SENT_PARAMS},
            }
            for admission in values.pop("admissions")
        ]
        numbers = {name: values.pop(name) for name in ("shared_tokens", "num_drafts", "num_chunks")}
        arrays = {name: _pack(array) for name, array in values.items() if array is not None}
        return Forward(arrays, admissions, numbers)

    def plan(self) -> StepPlan:
        arrays = {name: _unpack(array) for name, array in self.arrays.items()}
        admissions = tuple(map(_admission, self.admissions))
        return StepPlan(**arrays, admissions=admissions, **self.numbers)


class Sample(msgspec.Struct, tag=True):
    arrays: tuple[Array, Array] | None

    @staticmethod
    def of(masks: TokenMasks | None) -> "Sample":
        return Sample(None if masks is None else (_pack(masks.cells), _pack(masks.bits)))

    def masks(self) -> TokenMasks | None:
        return None if self.arrays is None else TokenMasks(*map(_unpack, self.arrays))


class Invoke(msgspec.Struct, tag=True):
    """A call between steps. Ranks that may refuse it agree on that among themselves."""

    method: str  # of the runner, or with a dot, of a part of it
    args: tuple[Any, ...]


class Close(msgspec.Struct, tag=True):
    pass


class Beat(msgspec.Struct, tag=True):
    progress: int  # commands finished and collectives entered


class Failure(msgspec.Struct, tag=True):
    message: str  # empty: the start failed, and rank 0 says why on the stderr that all share
    kind: str = "EngineError"  # the name of the exception, if there was one

    def __post_init__(self) -> None:
        self.message = self.message.encode(errors="replace").decode()[:4000]


Command = Start | Forward | Sample | Invoke | Close
Sign = Beat | Failure

RECEIPT = struct.Struct("!QI")  # from a worker: a step's number, and the checksum of its tokens


def checksum(plan: StepPlan, result: StepResult) -> int:
    return zlib.crc32(result.token_ids[plan.samples].tobytes())


def _values(instance: Any) -> dict[str, Any]:
    return {name: getattr(instance, name) for name in instance.__slots__}


def _pack(array: Any) -> Array:
    array = array if array.dtype == np.bool_ else array.astype(np.int32, copy=False)
    return "bool" if array.dtype == np.bool_ else "int32", array.shape, array.tobytes()


def _unpack(array: Array) -> Any:
    dtype, shape, data = array
    return np.frombuffer(data, _DTYPES[dtype]).reshape(shape).copy()


def _admission(values: dict[str, Any]) -> Admission:
    rebuilt = {
        "token_ids": _unpack(values["token_ids"]),
        "params": SamplingParams(**values["params"]),
        "end_token_ids": tuple(values["end_token_ids"]),
    }
    return Admission(**values | rebuilt)
