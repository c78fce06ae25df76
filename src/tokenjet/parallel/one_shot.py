"""All-reduce, residual and RMSNorm in one kernel, for messages too small to be worth a ring.

Each rank has a mailbox that all the others can write. A program takes one row: it posts the row
to every mailbox, raises its flag there, waits for the flags in its own, and adds the rows up in
float32 in rank order. So every rank gets the same bits, after one trip over the link.

    flags   int32 [rows, ranks]        the last turn that each rank has posted
    slots   [2, ranks, rows, width]    by the turn's parity

A row's turn is counted on the device, so graphs can replay the kernel. Two sets of slots suffice:
a rank reaches turn t + 2 only after all have posted t + 1, and so have finished reading t.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence

import torch
from torch import Tensor

from tokenjet.kernels.launch import jit, launch, let_next_start, power_of_two, tl, wait_for_inputs
from tokenjet.kernels.quantize import GROUP, empty_output, scale_kind, scale_strides, store_row
from tokenjet.parallel.group import Group
from tokenjet.parallel.nccl import CollectiveError

logger = logging.getLogger("tokenjet")

# All programs of a launch must fit on the GPU at once, as they wait for their peers.
MOST_ROWS = 64
MOST_RANKS = 16
_FLAG_BYTES = 4 * MOST_ROWS * MOST_RANKS
_PATIENCE = 1 << 28  # reads of a flag, each a trip to the L2 cache: a minute or more
_rendezvous_count = 0


@jit("rank", "patience", "row_stride", "group_stride")
def _one_shot(
    residual: tl.tensor,
    partial: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    addresses: tl.tensor,
    turns: tl.tensor,
    rank: int,
    patience: int,
    width: int,
    row_stride: int,
    group_stride: int,
    eps: float,
    RANKS: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    FLAG_BYTES: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, column, lane = tl.program_id(0), tl.arange(0, BLOCK), tl.arange(0, LANES)
    inside, at = column < width, row * width + column
    let_next_start(PDL)
    gain = tl.load(weight + column, inside, 0.0)
    home = tl.load(addresses + rank)
    all_flags = tl.load(addresses + lane, lane < RANKS, 0).to(tl.pointer_type(tl.int32))
    wait_for_inputs(PDL)
    turn = tl.load(turns + row) + 1
    missing = tl.load(turns + ROWS + row)  # 1 + a rank that was given up on, for good
    first_slot = (turn & 1) * RANKS

    mine = tl.load(partial + at, inside, 0.0)
    for peer in tl.static_range(RANKS):
        slots = (tl.load(addresses + peer) + FLAG_BYTES).to(partial.dtype)
        tl.store(tl.multiple_of(slots, 16) + (first_slot + rank) * ROWS * width + at, mine, inside)
    tl.debug_barrier()  # the release below then covers every thread's stores
    tl.atomic_xchg(all_flags + row * RANKS + rank, turn, lane < RANKS, sem="release", scope="sys")
    tl.store(turns + row, turn)
    values = tl.load(residual + at, inside, 0.0)

    flags = home.to(tl.pointer_type(tl.int32)) + row * RANKS
    for peer in tl.static_range(RANKS):
        left = tl.where(missing == 0, patience, 0)
        # A peer may be a turn ahead, and the count wraps around.
        behind = turn - tl.atomic_add(flags + peer, 0, sem="acquire", scope="sys")
        while (behind > 0) & (left > 0):
            behind = turn - tl.atomic_add(flags + peer, 0, sem="acquire", scope="sys")
            left -= 1
        missing = tl.where((behind > 0) & (missing == 0), peer + 1, missing)
    tl.debug_barrier()
    if missing != 0:
        tl.store(turns + ROWS + row, missing)
        tl.store(tl.load(addresses + RANKS).to(tl.pointer_type(tl.int32)), missing)

    slots = tl.multiple_of((home + FLAG_BYTES).to(partial.dtype), 16)
    total = tl.zeros((BLOCK,), tl.float32)
    for peer in tl.static_range(RANKS):  # past the L1 cache, which may hold an earlier turn
        posted = slots + (first_slot + peer) * ROWS * width + at
        total += tl.load(posted, inside, 0.0, cache_modifier=".cg").to(tl.float32)
    total = tl.where(missing == 0, total, float("nan"))
    values = (values.to(tl.float32) + total).to(values.dtype)
    tl.store(residual + at, values, inside)
    values = values.to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values) / width + eps) * gain.to(tl.float32)
    store_row(out, values, row, 0, width, scale, row_stride, group_stride, KIND)


def mailbox_bytes(ranks: int, width: int, dtype: torch.dtype) -> int:
    return _FLAG_BYTES + 2 * ranks * MOST_ROWS * width * dtype.itemsize


class OneShot:
    """One rank's end. `addresses` are all ranks' zeroed mailboxes, and `owner` keeps them alive."""

    def __init__(
        self, rank: int, addresses: Sequence[int], device: torch.device, owner: object = None
    ) -> None:
        self.patience = _PATIENCE
        self._rank, self._ranks, self._owner = rank, len(addresses), owner
        # In pinned memory, where the host sees it without waiting for the GPU.
        self._alarm = torch.zeros(1, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._addresses = torch.tensor([*addresses, self._alarm.data_ptr()], device=device)
        self._turns = torch.zeros(2 * MOST_ROWS, dtype=torch.int32, device=device)

    @staticmethod
    def connect(group: Group, width: int, dtype: torch.dtype) -> OneShot | None:
        """Puts the mailboxes in symmetric memory. If any rank cannot, all get None."""
        global _rendezvous_count
        if not (group.device.type == "cuda" and group.one_host and group.size <= MOST_RANKS):
            return None
        # PyTorch numbers its exchanges by process, so ranks with different pasts would never meet.
        if len(set(group.gather(_rendezvous_count))) > 1:
            logger.info("The one-shot all-reduce is left out: an earlier engine here used it.")
            return None
        _rendezvous_count += 1
        from torch.distributed import _symmetric_memory, distributed_c10d

        offset, name = None, group.process_group.group_name
        distributed_c10d._register_process_group(name, group.process_group)
        try:
            size = mailbox_bytes(group.size, width, dtype)
            mailbox = _symmetric_memory.empty(size, dtype=torch.uint8, device=group.device).zero_()
            torch.cuda.synchronize(group.device)
            handle = _symmetric_memory.rendezvous(mailbox, name)
            offset = mailbox.data_ptr() - handle.buffer_ptrs[group.rank]
        except RuntimeError as error:
            logger.info("The one-shot all-reduce is left out: %s", str(error).partition("\n")[0])
        finally:
            distributed_c10d._unregister_process_group(name)
        offsets = group.gather(offset)
        if None in offsets:
            return None
        addresses = [
            base + offset for base, offset in zip(handle.buffer_ptrs, offsets, strict=True)
        ]
        return OneShot(group.rank, addresses, group.device, (mailbox, handle))

    def __call__(
        self, residual: Tensor, partial: Tensor, weight: Tensor, eps: float, scale: Tensor | None
    ) -> Tensor:
        rows, width = residual.shape
        out, block = empty_output(residual, width, scale), max(power_of_two(width), GROUP)
        launch(
            _one_shot,
            (rows,),
            *(residual, partial, weight, out, scale, self._addresses, self._turns),
            *(self._rank, self.patience, width, *scale_strides(scale), eps),
            RANKS=self._ranks,
            LANES=power_of_two(self._ranks),
            ROWS=MOST_ROWS,
            FLAG_BYTES=_FLAG_BYTES,
            KIND=scale_kind(scale),
            BLOCK=block,
            num_warps=min(max(block // 256, 4), 16),
        )
        return out

    def check(self) -> None:
        """Raises if a launch that has run gave up waiting. Its results, and all later, are NaN."""
        if missing := int(self._alarm):
            raise CollectiveError(f"Rank {missing - 1} never reached an all-reduce.")
