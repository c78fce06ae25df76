"""What a compiled program is, as plain data. Tensors are named here and held beside it."""

from typing import Any

from msgspec import Struct

from tokenjet.trt.sizes import Formula


class _Part(Struct, frozen=True, forbid_unknown_fields=True):
    """Refuses a field that it does not know, since skipping one could change the program."""


class Layer(_Part, frozen=True, array_like=True):
    """A layer as TensorRT reports it. Tensors are numbered, the network's inputs first."""

    kind: str
    inputs: list[int | None]
    outputs: list[int]
    dtypes: list[str]
    shapes: list[list[int]]  # -1 where dynamic
    settings: dict[str, Any]
    origin: str  # the op that it was made for


class Definition(_Part, frozen=True):
    """A TensorRT network, with its layers in an order that they can run in."""

    layers: list[Layer]
    outputs: list[int]


class Engine(_Part, frozen=True, tag=True):
    """A step that TensorRT runs."""

    name: str  # of the tensor that holds the serialized engine
    inputs: list[str]
    # Dynamic dimensions that no input has. Each is passed as the length of one more input.
    lengths: list[str]
    outputs: list[str]
    output_dtypes: list[str]
    definition: Definition | None


class Call(_Part, frozen=True, tag=True):
    """A step that PyTorch runs. `fallback.py` gives the form of the arguments."""

    output: str
    op: str
    inputs: list[str]
    args: list[Any]
    kwargs: dict[str, Any]


class Input(_Part, frozen=True):
    """A tensor if it has a dtype, else a dynamic int if it has a shape, else a fixed value."""

    name: str
    dtype: str | None = None
    shape: list[Formula] | None = None
    value: Any = None


class Signature(_Part, frozen=True):
    inputs: list[Input]
    ranges: dict[str, tuple[int, int]]
    guards: list[Formula]  # what tracing assumed of sizes above 1
    checks: list[Formula]  # what the model asserts, and what keeps its slices in bounds


class Fallback(_Part, frozen=True):
    """An op that is left in PyTorch."""

    op: str
    node: str
    reason: str

    def __str__(self) -> str:
        return f"{self.op} ({self.node}): {self.reason}"


class Report(_Part, frozen=True):
    """How a program is divided between TensorRT and PyTorch."""

    num_engines: int
    fallback: list[Fallback]

    def __str__(self) -> str:
        head = f"TensorRT engines: {self.num_engines}. Ops left in PyTorch: {len(self.fallback)}."
        return "\n  ".join([head, *map(str, self.fallback)])


class Plan(_Part, frozen=True):
    signature: Signature
    steps: list[Engine | Call]
    outputs: list[Any]  # in the form of a call's arguments
    writes: dict[str, str]  # a mutated input or buffer, and the value that it gets
    constants: list[str]  # the weights that PyTorch's steps read
    buffers: dict[str, str]  # a mutated buffer, and its name in the module
    report: Report
