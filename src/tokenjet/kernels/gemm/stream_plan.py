"""How the streamed GEMM divides a matrix among programs, as measured on an H100."""

from __future__ import annotations

from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from tokenjet.kernels.gemm.stream import grouped_streamed, streamed
from tokenjet.kernels.launch import card, cdiv, hopper_host, launch, power_of_two
from tokenjet.ops.invariance import is_invariant

_SHORT = 128 << 10  # a program with no more weights than this leaves half its SM to the next GEMM
_SHALLOW_BYTES, _DEEP_BYTES = 108 << 10, 200 << 10
_EARLY = 99  # stages left, which for all but the largest matrices is at the start
_COLUMN_COST = 160  # each column of a tile takes about one part in this many from its rate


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
    stages: int
    blocked: bool
    flight: int = 2  # stages that may be on their way
    lead: int = _EARLY  # stages left when the next kernel may start
    light: bool = False  # it needs few registers

    @property
    def _registers(self) -> tuple[int, int]:
        """The multipliers' and the copiers': as few as do not spill, so that other kernels fit."""
        if self.light:
            return 64, 56
        return 104 if self.tokens * self.fold < 64 else 168 if self.blocked else 128, 80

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
        experts, (registers, copier_registers) = len(pieces) // halves, self._registers
        sizes = Sizes(
            self.tokens, self.fold, self.depth, self.stages, halves, self.blocked, experts,
            power_of_two(experts), places, power_of_two(self.tokens * places), copier_registers,
        )
        launch(
            grouped_streamed if routing else streamed, (self.programs,), out, x, tiles, *terms,
            tokens, width, pieces.shape[2], *strides, min(self.flight, self.stages), self.lead,
            *routing, SIZES=sizes, maxnreg=registers,
        )


def suits(x: Tensor, w: Tensor) -> bool:
    """Whether the kernel can run. Its order of summing depends on the tokens."""
    whole = w.shape[-1] * w.element_size() % 128 == 0 and w.element_size() <= 2
    return whole and card(x).capability == 90 and not is_invariant()


def height_for(tokens: int, fold: int) -> int:
    """A tile has eight columns or more. Each further height is a kernel to compile."""
    return max(8 // fold, 2) if tokens <= 2 else max(power_of_two(tokens), 8)


def plan_dense(tokens: int, w: Tensor, blocked: bool) -> Plan:
    row_bytes = w.shape[1] * w.element_size()
    return _plan(tokens, len(w), row_bytes, blocked, card(w).multiprocessors)


@cache
def _plan(tokens: int, rows: int, row_bytes: int, blocked: bool, multiprocessors: int) -> Plan:
    """Folding gives more SMs an equal share, and makes each copy more inputs.

    A shallow ring fills beside other kernels, which it must not hold up. A deep one leaves no room
    for the next GEMM, which so can queue for its SM long before.
    """
    folds = [f for f in (2, 4, 8) if f * height_for(tokens, f) <= (32 if blocked else 64)]
    items = {fold: cdiv(rows * fold, 64) for fold in (1, *folds)}
    busy = {fold: cdiv(count, cdiv(count, multiprocessors)) for fold, count in items.items()}
    fold = max(items, key=lambda f: busy[f] * (_COLUMN_COST - f * height_for(tokens, f)))
    programs, height = busy[fold], height_for(tokens, fold)
    shallow = rows * row_bytes <= _SHORT * programs and tokens <= 16
    depth = 2 if shallow or blocked else 4
    stage_bytes = depth * (64 + height * fold) * (128 + 4 * blocked)
    steps = cdiv(items[fold], programs) * cdiv(row_bytes, 128 * depth * fold)
    stages = min((_SHALLOW_BYTES if shallow else _DEEP_BYTES) // stage_bytes, steps)
    flight, lead = (1, 2) if shallow else (3 if blocked else 2, _EARLY)
    light = shallow and height * fold <= 32 and not blocked
    return Plan(programs, height, fold, depth, stages, blocked, flight, lead, light)


def pays(tokens: int, w: Tensor, blocked: bool) -> bool:
    """It does not if a few SMs would each read much. A split GEMM then spreads that."""
    if tokens == 1 and w.nbytes > 256 << 20:  # a GEMV of that size is at the floor
        return False
    programs = plan_dense(tokens, w, blocked).programs
    return programs >= 64 or w.nbytes <= _SHORT * programs
