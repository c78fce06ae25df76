"""Load other weights into a model that is running, at the addresses that its graphs hold."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from tokenjet.checkpoint.build import build_decoder
from tokenjet.checkpoint.files import StoredTensor
from tokenjet.checkpoint.held import HeldTensor
from tokenjet.checkpoint.loader import Loader
from tokenjet.core.errors import CheckpointError
from tokenjet.core.spec import ModelSpec
from tokenjet.model.decoder import Decoder
from tokenjet.quant.format import Part, WeightFormat
from tokenjet.quant.stored import Projection, Stored, Write
from tokenjet.source import ModelSource

T = TypeVar("T")

_CHUNK_BYTES = 128 << 20  # it bounds what quantizing takes beside the weights
_REMEDY = "Give weights of the same model, quantized alike, or start a new engine on these."


class Weights:
    """One rank's decoder, and how `loader` made it."""

    def __init__(self, model: Decoder, loader: Loader, max_len: int) -> None:
        self.model, self.max_len, self.placed = model, max_len, dict(loader.placed)
        self.options = loader.dtype, loader.device, loader.to_fp8, loader.shard, loader.adapted


class Update(Loader):
    """Builds the model again, but hands out the present one's large tensors and puts off all
    writing. So making one checks every name and shape and changes nothing, until `write`.
    """

    def __init__(
        self, weights: Weights, source: ModelSource, tensors: Iterable[Path | StoredTensor]
    ) -> None:
        super().__init__(source, *weights.options, tensors)
        self._present: Mapping[Hashable, Any] = weights.placed
        self._writes: list[Callable[[], object]] | None = []  # None once they are under way
        built = build_decoder(self, weights.max_len)
        pairs = _counterparts(weights.model, built, "model")
        # Norms, biases and the like were made afresh, and are copied over at the end.
        self._small = {
            id(old): (old, new) for old, new in pairs if old.data_ptr() != new.data_ptr()
        }

    def write(self) -> None:
        writes, self._writes = self._writes or [], None
        with self:
            for write in writes:
                write()
        for old, new in self._small.values():
            old.copy_(new)

    def _lacks(self, name: str) -> str:
        return (
            f"The update has no tensor {name}. Give every tensor in one call. If it is a buffer, "
            "which named_parameters() leaves out, give the model's state_dict()."
        )

    def place(self, name: str, room: T) -> T:
        if (key := self._key(name, room)) not in self._present:
            raise CheckpointError(f"The engine has no tensor of its own for {name}. {_REMEDY}")
        present: T = self._present[key]
        for _ in _counterparts(present, room, name):
            pass
        return present

    def load(self, weight: WeightFormat, parts: Sequence[Part]) -> None:
        assert self._writes is not None
        self._writes.append(partial(weight.load, self, parts))

    def stream(self, stored: Stored, write: Write) -> None:
        if self._writes is not None:
            self._writes.append(partial(self.stream, stored, write))
        elif isinstance(stored, HeldTensor):  # straight from where it lies
            step = max(_CHUNK_BYTES // stored.row_bytes, 1)
            for i, values in enumerate(stored.values.split(step)):
                write(slice(i * step, i * step + len(values)), values.contiguous())
        else:
            super().stream(stored, write)


def _counterparts(old: Any, new: Any, where: str) -> Iterator[tuple[Tensor, Tensor]]:
    """Each tensor of `old` with that of `new`. All else must agree, as graphs have recorded it."""
    if isinstance(old, ModelSpec | Projection):  # how the tensors were stored
        return
    if _outline(old) != _outline(new):
        raise CheckpointError(
            f"With these weights {where} would be {_outline(new)}, but it is {_outline(old)}. "
            f"{_REMEDY}"
        )
    if isinstance(old, Tensor):
        yield old, new
    elif isinstance(old, tuple):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _counterparts(pair[0], pair[1], f"{where}[{index}]")
    elif is_dataclass(old):
        for name in (field.name for field in fields(old)):
            yield from _counterparts(getattr(old, name), getattr(new, name), f"{where}.{name}")


def _outline(part: object) -> object:
    if isinstance(part, Tensor):
        return f"{part.dtype} {list(part.shape)}"
    if isinstance(part, tuple):
        return f"{len(part)} parts"
    return type(part).__name__ if is_dataclass(part) else part
