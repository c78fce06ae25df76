"""Each request's row of device state, and the one upload a step makes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokenjet.core.step import Ints, StepPlan
from tokenjet.kernels.launch import cdiv
from tokenjet.kernels.prepare import write_cells
from tokenjet.runner.device import Setup
from tokenjet.sampling.sampler import CELLS, Sampler
from tokenjet.sampling.transfer import to_device

# Two steps may be in flight while the host fills the next one's buffer.
_RING = 3
_MOST_WRITES = 1 << 14


@dataclass(frozen=True, slots=True)
class Fields:
    """Where the parts of an upload start, in int32. Each is on a 16-byte boundary."""

    rows: int
    lengths: int
    offsets: int
    token_ids: int  # the step's writes to the state follow its token ids
    bounds: int = 0
    span: int = 4


class Inputs:
    """A row of `state` has the sampler's cells, then a block table for each KV group.

    The last row belongs to the sequences that pad a graph.
    """

    def __init__(self, setup: Setup, num_groups: int, vocab_size: int) -> None:
        self._table_cells = cdiv(setup.max_len, 4 * setup.block_size) * 4
        shape = setup.max_seqs + 1, CELLS + num_groups * self._table_cells
        self._state = torch.zeros(shape, dtype=torch.int32, device=setup.device)
        self.tables = self._state[:, CELLS:].unflatten(1, (num_groups, -1))
        self.sampler = Sampler(self._state[:, :CELLS], vocab_size)

        room = cdiv(setup.max_seqs + 1, 4) * 4
        self._at = at = Fields(8, 8 + room, 8 + 2 * room, 8 + 3 * room)
        size = at.token_ids + cdiv(setup.max_tokens, 2) * 2 + 2 * _MOST_WRITES
        self._buffer = buffer = self._state.new_zeros(size)
        self.rows, self.lengths = buffer[at.rows : at.lengths], buffer[at.lengths : at.offsets]
        self.offsets, self.token_ids = buffer[at.offsets : at.token_ids], buffer[at.token_ids :]
        self.span = buffer[at.span : at.span + 1]
        pinned = setup.device.type == "cuda"
        self._ring = [torch.zeros(size, dtype=torch.int32, pin_memory=pinned) for _ in range(_RING)]

        # Known tokens stay on the host and travel with the step that runs them.
        self._known: list[Ints] = [np.zeros(0, np.int32)] * len(self._state)
        self._known_counts = np.zeros(len(self._state), np.int32)

    def upload(self, plan: StepPlan, sequences: int, tokens: int, span: int) -> None:
        """Send `plan`, padded to this many sequences and tokens."""
        writes = self._collect_writes(plan)
        if len(writes) > _MOST_WRITES:  # many long prefix hits at once
            bounds = to_device(np.array([0, len(writes)], np.int32), self._state.device)
            write_cells(self._state, to_device(writes, self._state.device), bounds)
            writes = writes[:0]

        self._ring.append(staged := self._ring.pop(0))
        host, at, count = staged.numpy(), self._at, len(plan.rows)
        first = cdiv(at.token_ids + tokens, 2)
        used = 2 * (first + len(writes))
        host[at.bounds], host[at.bounds + 1], host[at.span] = first, used // 2, span
        rows, lengths, offsets = host[at.rows :], host[at.lengths :], host[at.offsets :]
        rows[:count], rows[count:sequences] = plan.rows, len(self._state) - 1
        lengths[:count], lengths[count:sequences] = plan.starts + plan.counts, 0
        np.add.accumulate(plan.counts, out=offsets[1 : count + 1])
        offsets[count + 1 : sequences + 1] = offsets[count]
        ids = host[at.token_ids : 2 * first]
        ids[:] = -1
        for i in (plan.starts < self._known_counts[plan.rows]).nonzero()[0].tolist():
            known = self._known[rows[i]][plan.starts[i] : lengths[i]]
            ids[offsets[i] : offsets[i] + len(known)] = known
        host[2 * first : used] = writes.ravel()
        self._buffer[:used].copy_(staged[:used], non_blocking=True)

    def apply_writes(self) -> None:
        """Bring the state up to date. It starts every step, inside the graph if there is one."""
        write_cells(self._state, self._buffer.view(-1, 2), self._buffer[:2])

    def last_indices(self, count: int) -> Tensor:
        """Where each sequence's last token is."""
        return self.offsets[1 : count + 1] - 1

    def _collect_writes(self, plan: StepPlan) -> Ints:
        """`[n, 2]`: the flat index and the new value of each cell that changes."""
        width, blocks = self._state.shape[1], plan.block_writes
        writes = np.empty((len(blocks) + CELLS * len(plan.admissions), 2), np.int32)
        strides = np.array([self._table_cells, width, 1], np.int32)
        writes[: len(blocks), 0] = blocks[:, :3] @ strides + CELLS
        writes[: len(blocks), 1] = blocks[:, 3]
        by_request = writes[len(blocks) :].reshape(-1, CELLS, 2)
        for admission, cells in zip(plan.admissions, by_request, strict=True):
            self._known[admission.row] = admission.token_ids
            self._known_counts[admission.row] = len(admission.token_ids)
            cells[:, 0] = np.arange(CELLS) + admission.row * width
            cells[:, 1] = self.sampler.admit(admission)
        return writes
