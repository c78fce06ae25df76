"""A checkpoint as a weight format sees it: tensors by name, and the slice that a rank takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

Write = Callable[[slice, Tensor], object]  # takes some rows, and their values


@dataclass(frozen=True, slots=True)
class Share:
    """`size` indices along a dimension, from `start` on. Those past its end hold zeros."""

    start: int
    size: int


def scaled(share: Share | None, times: int, over: int = 1) -> Share | None:
    """The same share in other units. None is all."""
    return share and Share(share.start * times // over, share.size * times // over)


class Stored(Protocol):
    """A tensor that has not been read."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> torch.dtype: ...
    def read(self, rows: range | None = None, buffer: Tensor | None = None) -> Tensor: ...
    def cut(self, dim: int, share: Share | None, parts: int = 1) -> Stored: ...


class Reader(Protocol):
    """`checkpoint.Loader` describes each of these."""

    dtype: torch.dtype
    device: torch.device

    def __contains__(self, name: str) -> bool: ...
    def find(self, name: str, shape: tuple[int, ...] | None = None) -> Stored: ...
    def find_plain(self, name: str, *shape: int) -> Stored: ...
    def copy_all(self, tensors: Sequence[Stored], out: Tensor) -> None: ...
    def stream(self, stored: Stored, write: Write) -> None: ...
    def later(self, job: Callable[[], object]) -> None: ...


@dataclass(frozen=True, slots=True)
class Projection:
    """A matrix `[rows, columns]` that the spec calls for, and this rank's share of it."""

    name: str
    rows: int
    columns: int
    outputs: Share | None = None
    inputs: Share | None = None
    stacked: int = 0  # above 0: the matrices of this many experts, in one tensor
    gated: bool = False  # each holds gates and ups, and `outputs` is a share of both
    interleaved: bool = False  # as in `MoESpec`

    @property
    def shape(self) -> tuple[int, int]:
        """Of this rank's share, with stacked experts one under another."""
        rows = self.outputs.size * (1 + self.gated) if self.outputs else self.rows
        return rows * (self.stacked or 1), self.inputs.size if self.inputs else self.columns

    def cut_outputs(self, stored: Stored, dim: int) -> Stored:
        if self.gated and self.interleaved:
            return stored.cut(dim, scaled(self.outputs, 2))
        return stored.cut(dim, self.outputs, parts=1 + self.gated)

    def gates_first(self, rows: Tensor) -> Tensor:
        return torch.cat((rows[0::2], rows[1::2])) if self.gated and self.interleaved else rows
