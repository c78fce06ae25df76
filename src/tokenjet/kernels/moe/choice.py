"""Which tactics suit a layer's experts, and which one runs where nobody has tuned them.

Nearly all follows from the load: how many tokens an expert has on average.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tokenjet.kernels.gemm import stream_plan
from tokenjet.kernels.launch import card, power_of_two
from tokenjet.kernels.moe.gemv import Strip
from tokenjet.kernels.moe.grouped_gemm import BaseTile, Tile
from tokenjet.kernels.moe.streamed import StreamedTile
from tokenjet.kernels.moe.tactics import Dequantizing, Gemv, Grouped, Mxfp4Gemv
from tokenjet.ops import Tactic, Tunable
from tokenjet.ops.invariance import is_invariant

BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
Runner = Dequantizing | Gemv | Grouped | Mxfp4Gemv

_GEMV, _WIDE_GEMV = Gemv(Strip(16, 4), Strip(16, 4)), Gemv(Strip(32, 8), Strip(32, 8))
# Best first, each with the highest load that it is chosen for. The last ones fit smaller cards.
_FP8 = {
    Grouped(StreamedTile(16, 64, 4), StreamedTile(16, 64, 6, depth=3)): 8,
    Grouped(Tile(16, 128, 5), Tile(16, 128, 3)): 0.5,
    Grouped(Tile(16, 256, 3), Tile(16, 128, 3)): 8,
    Grouped(Tile(16, 128, 4), Tile(16, 128, 4)): 8,
    Grouped(Tile(32, 256, 3), Tile(32, 128, 3, tma=True)): 16,
    Grouped(Tile(32, 128, 4), Tile(32, 128, 4)): 16,
    Grouped(Tile(64, 256, 4, 8), Tile(64, 128, 3, tma=True)): 32,
    Grouped(Tile(128, 256, 4, 8, 2, tma=True), Tile(64, 128, 3, tma=True)): None,
    Grouped(Tile(128, 256, 4, 8, 2, tma=True), Tile(128, 256, 4, 8, 2, tma=True)): None,
    Grouped(Tile(64, 128, 4), Tile(64, 128, 3)): None,
}
_PLAIN = {Grouped(tile, tile): most for tile, most in (
    (StreamedTile(16, 64, 4), 8),
    (Tile(16, 128, 4), 8), (Tile(32, 128, 4, tma=True), 16), (Tile(32, 128, 4), 16),
    (Tile(64, 128, 4, tma=True), 64), (Tile(64, 128, 4), 64),
    (Tile(128, 256, 4, 8, tma=True), None), (Tile(128, 128, 3), None),
)}
# Tokens, weight rows, depth, stages, warps and heights. The tiles for single pairs are deep on
# purpose: small ones launched early crowd onto the first free SMs, which a timing in a loop hides.
_DEQUANTIZING = [replace(Dequantizing(*sizes), gluon=True) for sizes in (
    (1, 64, 320, 3), (16, 64, 64, 8), (16, 64, 192, 4), (16, 64, 192, 3), (32, 128, 64, 6, 4, 2),
    (64, 128, 64, 5, 4, 3), (128, 128, 64, 5, 4, 3), (128, 128, 64, 5, 8, 3),
)] + [Dequantizing(*sizes) for sizes in (
    (1, 64, 256, 4), (1, 64, 128, 4), (16, 128, 128, 4), (16, 64, 128, 4), (32, 128, 64, 4),
    (64, 128, 64, 4), (128, 128, 64, 3, 8),
)]


@dataclass(frozen=True, slots=True)
class Problem:
    """What the choice depends on."""

    x: Tensor
    count: int  # experts for each token
    up: Tensor
    down: Tensor
    fp8_inputs: bool

    @classmethod
    def of(cls, x: Tensor, ids: Tensor, weights: Tensor, *rest: Any) -> Problem:
        """From the arguments of `experts`."""
        return cls(x, ids.shape[1], rest[0], rest[4], rest[-1])

    @property
    def load(self) -> float:
        return power_of_two(len(self.x)) * self.count / len(self.up)

    @property
    def _row_bytes(self) -> list[int]:
        return [w.shape[2] * w.element_size() for w in (self.up, self.down)]

    @property
    def _depths(self) -> tuple[int, int]:
        """The inputs of both GEMMs, in MXFP4."""
        return self.x.shape[1], self.up.shape[1] * 8

    @property
    def _suits_gluon(self) -> bool:
        types = self.up.dtype, self.down.dtype, self.x.dtype
        return types == (torch.int16, torch.int16, torch.bfloat16) and card(self.x).capability == 90

    def takes(self, tactic: Runner) -> bool:
        """Whether `tactic` can run, and is near enough to the load to be worth timing."""
        x, types = self.x, {self.up.dtype, self.down.dtype}
        if is_invariant() and not self.keeps_order(tactic):
            return False
        match tactic:
            case Mxfp4Gemv():  # whole rows must fit in shared memory
                short = max(x.shape[1], self.up.shape[1] * 8) <= 4096
                return self._suits_gluon and short and self.load <= 0.25
            case Gemv():
                return types.isdisjoint({torch.int16, torch.float32}) and self.load <= 1
            case Grouped():
                same = self.fp8_inputs or (types == {x.dtype} and x.element_size() == 2)
                return same and self._fits(tactic.up) and self._fits(tactic.down)
            case Dequantizing():
                widens = types != {x.dtype} and not self.fp8_inputs
                return widens and self._takes_dequantizing(tactic)

    def keeps_order(self, tactic: Runner) -> bool:
        """Whether `tactic` is of the family that invariance takes, whose tiles all sum alike."""
        plain = {self.up.dtype, self.down.dtype} == {self.x.dtype}
        if not isinstance(tactic, Dequantizing):
            return isinstance(tactic, Grouped)
        if self._suits_gluon and all(k % 64 == 0 and k > 64 for k in self._depths):
            return tactic.gluon
        return plain or (tactic.depth == 64 and not tactic.gluon)  # it scales each turn's sum

    def _near(self, tokens: int) -> bool:
        return min(self.load / 2, 64) <= tokens <= max(4 * self.load, 16)

    def _fits(self, tile: BaseTile) -> bool:
        if not isinstance(tile, Tile):
            suits = all(stream_plan.suits(self.x, w) for w in (self.up, self.down))
            return suits and self._near(tile.tokens)
        gpu, aligned = card(self.x), all(size % 16 == 0 for size in self._row_bytes)
        copies = not tile.tma or (gpu.has_hopper_features and aligned)
        return copies and tile.shared_bytes <= gpu.shared_bytes and self._near(tile.tokens)

    def _takes_dequantizing(self, tile: Dequantizing) -> bool:
        x, up, load = self.x, self.up, self.load
        weight_bytes = 0.54 if up.dtype == torch.int16 else up.element_size()
        stage = (max(tile.tokens, 16) * x.element_size() + tile.rows * weight_bytes) * tile.depth
        if stage * tile.stages > card(x).shared_bytes or x.dtype == torch.float32:
            return False
        if tile.gluon:
            # Both GEMMs take two whole stages or more.
            whole = all(depth % tile.depth == 0 and depth > tile.depth for depth in self._depths)
            if not (self._suits_gluon and whole):
                return False
        if tile.tokens == 1:
            return load <= 1
        return min(load, 128) <= tile.tokens <= max(4 * load, 16)

    def best(self) -> Runner | None:
        """What usually wins on an H100."""
        tokens, load = len(self.x), self.load
        wanted: list[Runner] = [Mxfp4Gemv()] if tokens <= 2 else []
        # Real tokens share experts more often than chance has it, and a GEMV gains nothing by that.
        if load <= (0.5 if tokens <= 2 else 0.25):
            wanted.append(_GEMV if max(self._row_bytes) <= 4096 else _WIDE_GEMV)
        for tactic, most in (_FP8 if self.fp8_inputs else _PLAIN).items():
            # Lower tiles for `down` share an SM, which hides the start and end of a short K.
            needless = tactic.down.tokens < tactic.up.tokens and self._row_bytes[1] > 1024
            if (most is None or load <= most) and not needless:
                wanted.append(tactic)
        wanted += sorted(_DEQUANTIZING, key=lambda tile: (not tile.gluon, tile.tokens))
        return next(filter(self.takes, wanted), None)

    def best_short(self) -> Gemv | Grouped | Mxfp4Gemv | None:
        """The tactic for `fused_moe`, if the step is short enough for that to be faster."""
        if is_invariant():
            return None  # it rounds after weighting each expert's output
        if len(self.x) > 16 or power_of_two(len(self.x)) * len(self.up) > 5000:
            return None  # its router reads each expert's row again for each token
        tactic = self.best()
        if isinstance(tactic, Grouped):
            return tactic if tactic.holds(len(self.x)) else None
        return None if isinstance(tactic, Dequantizing) else tactic


def _takes(tactic: Runner, *args: Any) -> bool:
    return Problem.of(*args).takes(tactic)


def _default(*args: Any) -> str:
    return str(Problem.of(*args).best() or "any")


def _describe(x: Tensor, ids: Tensor, weights: Tensor, up: Tensor, *rest: Any) -> str:
    sizes, down = "x".join(map(str, up.shape)), rest[3]
    types = f"{up.dtype}" + f"/{down.dtype}" * (down.dtype != up.dtype)
    return f"{ids.shape[1]} of {sizes} {types} {x.shape[1]} {x.dtype}".replace("torch.", "")


def tunable(
    name: str, reference: Callable[..., Tensor], fp8_inputs: bool, tolerance: float
) -> Tunable:
    runners: list[Runner] = [_GEMV, _WIDE_GEMV]
    runners += [*_FP8] if fp8_inputs else [*_PLAIN, Mxfp4Gemv(), *_DEQUANTIZING]
    small = Tile(32, 128, 2)
    first = Grouped(small, small) if fp8_inputs else Dequantizing(32, 64, 64, 2)
    tactics = [
        Tactic("any", first, lambda *a: not is_invariant() or Problem.of(*a).keeps_order(first)),
        *(Tactic(str(runner), runner, partial(_takes, runner)) for runner in runners),
    ]
    return Tunable(
        name, reference=reference, tactics=tactics, dynamic={0: 0, 1: 0, 2: 0}, buckets=BUCKETS,
        default=_default, weights=(3, 4, 7, 8), tolerance=tolerance, key=_describe,
    )
