"""How the streamed GEMM divides a matrix among programs, as measured on an H100."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from tokenjet.kernels.gemm.stream import grouped_streamed, streamed
from tokenjet.kernels.launch import card, cdiv, hopper_host, launch, power_of_two
from tokenjet.ops.invariance import is_invariant

_SHORT = 128 << 10  # a program with no more weights than this leaves half its SM to the next GEMM
_SHALLOW_BYTES, _DEEP_BYTES = 108 << 10, 200 << 10


class Sizes(NamedTuple):
    """What the kernel is compiled for."""

    tokens: int  # in a tile
    fold: int
    depth: int  # tiles in a stage of the ring
    stages: int
    halves: int  # 2 if gated
    blocked: bool  # its scales go by 128 inputs
    experts: int
    experts_block: int
    places: int
    pairs_block: int
    copier_registers: int


class Plan(NamedTuple):
    programs: int
    tokens: int
    fold: int
    depth: int
    shared_bytes: int
    blocked: bool

    @property
    def _pacing(self) -> tuple[int, int]:
        """The stages that may be on their way, and those left when the next kernel may start.

        A shallow ring fills beside other kernels, which it must not hold up. A deep one leaves no
        room for the next GEMM, which so can queue for its SM long before.
        """
        if self.shared_bytes == _SHALLOW_BYTES:
            return 1, 2
        return 3 if self.depth == 2 else 2, 99

    def run(
        self, out: Tensor, x: Tensor, w: Tensor, terms: tuple[Tensor | None, ...],
        strides: tuple[int, ...], gated: bool, routing: tuple[Any, ...] = (),
    ) -> None:
        """`terms` are the kernel's scales and bias, and `routing` the arguments of experts."""
        halves, width, piece = 1 + gated, out.shape[1], 128 // w.element_size()
        tokens, places = routing[0].shape if routing else (len(x), 1)
        pieces, rows = w.view(-1, width, x.shape[1] // piece, piece), 64 // self.fold // halves
        tiles = hopper_host.TensorDescriptor.from_tensor(
            pieces, [halves, rows, self.fold, piece],
            hopper_host.NVMMASharedLayout(128, 8 * w.element_size(), 4),
        )
        experts, columns = len(pieces) // halves, self.tokens * self.fold
        stages = self.shared_bytes // (self.depth * (64 + columns) * (128 + 4 * self.blocked))
        if not routing:
            turns = cdiv(pieces.shape[2], self.depth * self.fold)
            stages = min(stages, cdiv(cdiv(width, rows), self.programs) * turns)
        # As few as do not spill, so that other kernels fit beside it.
        light = self.depth == 2 and columns <= 32 and not (self.blocked or routing)
        most = 168 if self.blocked else 128
        registers = 64 if light else most if columns == 64 else 104
        sizes = Sizes(
            self.tokens, self.fold, self.depth, stages, halves, self.blocked, experts,
            power_of_two(experts), places, power_of_two(self.tokens * places),
            copier_registers=56 if light else 80,
        )
        flight, lead = self._pacing
        launch(
            grouped_streamed if routing else streamed, (self.programs,), out, x, tiles, *terms,
            tokens, width, pieces.shape[2], *strides, min(flight, stages), lead, *routing,
            SIZES=sizes, maxnreg=registers,
        )


def suits(x: Tensor, w: Tensor) -> bool:
    """Whether the kernel can run. Its order of summing depends on the tokens."""
    whole = w.shape[-1] * w.element_size() % 128 == 0 and w.element_size() <= 2
    return whole and card(x).capability == 90 and not is_invariant()


def height_for(tokens: int, fold: int) -> int:
    """A tile has eight columns or more. Each further height is a kernel to compile."""
    return max(8 // fold, 2) if tokens <= 2 else max(power_of_two(tokens), 8)


def plan_dense(tokens: int, w: Tensor, blocked: bool) -> Plan:
    """Folding gives more SMs an equal share, and makes each copy more inputs."""
    most = card(w).multiprocessors

    def programs(fold: int) -> int:
        items = cdiv(len(w) * fold, 64)
        return cdiv(items, cdiv(items, most))

    columns = {fold: fold * height_for(tokens, fold) for fold in (1, 2, 4, 8)}
    folds = [fold for fold in columns if fold == 1 or columns[fold] <= (32 if blocked else 64)]
    fold = max(folds, key=lambda fold: programs(fold) * (160 - columns[fold]))
    short = w.nbytes <= _SHORT * programs(fold) and tokens <= 16
    depth, shared_bytes = (2, _SHALLOW_BYTES) if short else (2 if blocked else 4, _DEEP_BYTES)
    return Plan(programs(fold), columns[fold] // fold, fold, depth, shared_bytes, blocked)


def pays(tokens: int, w: Tensor, blocked: bool) -> bool:
    """It does not if a few SMs would each read much. A split GEMM then spreads that."""
    if tokens == 1 and w.nbytes > 256 << 20:  # a GEMV of that size is at the floor
        return False
    programs = plan_dense(tokens, w, blocked).programs
    return programs >= 64 or w.nbytes <= _SHORT * programs
