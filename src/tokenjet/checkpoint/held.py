"""Tensors that a trainer holds in memory, read as if they lay in a checkpoint."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tokenjet.checkpoint.files import DTYPES, StoredTensor
from tokenjet.core.errors import CheckpointError
from tokenjet.graphs.weak import has_plain_memory, same_view
from tokenjet.quant.stored import Share

_TYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True, slots=True)
class HeldTensor(StoredTensor):
    values: Tensor  # on any device

    @staticmethod
    def of(name: str, values: Tensor) -> "HeldTensor":
        type_name = _TYPE_NAMES.get(values.dtype, str(values.dtype))
        place = Path("the update"), 0, values.nbytes
        return HeldTensor(name, *place, type_name, tuple(values.shape), values)

    def read(self, rows: range | None = None, buffer: Tensor | None = None) -> Tensor:
        values = self.values if rows is None else self.values[rows.start : rows.stop]
        return values.cpu().contiguous()

    def cut(self, dim: int, share: Share | None, parts: int = 1) -> StoredTensor:
        if share is None:
            return self
        values = self.values.unflatten(dim, (parts, -1)).movedim(dim + 1, 0)
        values = values[share.start : share.start + share.size]
        if beyond := share.size - len(values):
            values = torch.cat((values, values.new_zeros((beyond, *values.shape[1:]))))
        return HeldTensor.of(self.name, values.movedim(0, dim + 1).flatten(dim, dim + 1))

    def equals(self, other: StoredTensor, rounded: bool = False) -> bool:
        assert isinstance(other, HeldTensor) and not rounded
        ours, theirs = self.values, other.values
        return same_view(ours, theirs) or ours.equal(theirs.to(ours))


def hold(pairs: Iterable[object]) -> list[HeldTensor]:
    held = []
    for index, pair in enumerate(pairs):
        match pair:
            case (str(name), Tensor() as values):
                if not has_plain_memory(values):
                    raise CheckpointError(
                        f"Tensor {name} is a {type(values).__name__} on {values.device} with no "
                        "dense values of its own. Gather it first, as full_tensor() does."
                    )
                held.append(HeldTensor.of(name, values.detach()))
            case _:
                raise CheckpointError(
                    f"Item {index} of the weights is not a name and a tensor. Give a folder, "
                    "a state_dict() or named_parameters()."
                )
    return held


def save(tensors: Sequence[HeldTensor], path: Path) -> None:
    """As safetensors, for ranks in other processes to take their shares from."""
    header, end = {}, 0
    for held in tensors:
        span = end, (end := end + held.size_bytes)
        header[held.name] = {"dtype": held.type_name, "shape": held.shape, "data_offsets": span}
    with path.open("wb") as file:
        text = json.dumps(header).encode()
        file.write(len(text).to_bytes(8, "little") + text)
        for held in tensors:
            file.write(held.read().view(-1).view(torch.uint8).numpy().data)
