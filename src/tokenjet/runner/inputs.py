"""Each request's row of device state, and the one upload a step makes."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokenjet.core.step import Ints, StepPlan
from tokenjet.kernels.launch import cdiv
from tokenjet.kernels.prepare import write_cells
from tokenjet.runner.device import Setup
from tokenjet.runner.ring import prefixes, ring
from tokenjet.sampling.sampler import CELLS, Sampler
from tokenjet.sampling.transfer import to_device

_MOST_WRITES = 1 << 14
_GRAIN = 512  # uploads are rounded up to this many int32, so that few lengths occur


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
        table_cells = cdiv(setup.max_len, 4 * setup.block_size) * 4
        shape = setup.max_seqs + 1, CELLS + num_groups * table_cells
        self._strides = np.array([table_cells, shape[1], 1], np.int32)  # by group, row and index
        self._padding_row = setup.max_seqs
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
        self._ring, self._first = ring(size, setup.device), prefixes(buffer)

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

        staged = next(self._ring)
        host, at, count = staged.array, self._at, len(plan.rows)
        first = cdiv(at.token_ids + tokens, 2)
        used = 2 * (first + len(writes))
        host[at.bounds], host[at.bounds + 1], host[at.span] = first, used // 2, span
        rows, lengths, offsets = host[at.rows :], host[at.lengths :], host[at.offsets :]
        rows[:count], rows[count:sequences] = plan.rows, self._padding_row
        lengths[:count], lengths[count:sequences] = plan.starts + plan.counts, 0
        np.add.accumulate(plan.counts, out=offsets[1 : count + 1])
        offsets[count + 1 : sequences + 1] = offsets[count]
        ids = host[at.token_ids : 2 * first]
        ids[:] = -1
        for i in (plan.starts < self._known_counts.take(plan.rows)).nonzero()[0].tolist():
            known = self._known[rows[i]][plan.starts[i] : lengths[i]]
            ids[offsets[i] : offsets[i] + len(known)] = known
        host[2 * first : used] = writes.ravel()
        sent = cdiv(used, _GRAIN) * _GRAIN
        self._first(sent).copy_(staged.first(sent), non_blocking=True)

    def apply_writes(self) -> None:
        """Bring the state up to date. It starts every step, inside the graph if there is one."""
        write_cells(self._state, self._buffer.view(-1, 2), self._buffer[:2])

    def last_indices(self, count: int) -> Tensor:
        """Where each sequence's last token is."""
        return self.offsets[1 : count + 1] - 1

    def _collect_writes(self, plan: StepPlan) -> Ints:
        """`[n, 2]`: the flat index and the new value of each cell that changes."""
        blocks = plan.block_writes
        writes = np.empty((len(blocks) + CELLS * len(plan.admissions), 2), np.int32)
        if len(blocks):
            writes[: len(blocks), 0] = blocks[:, :3] @ self._strides + CELLS
            writes[: len(blocks), 1] = blocks[:, 3]
        for i, admission in enumerate(plan.admissions):
            cells = writes[len(blocks) + i * CELLS :][:CELLS]
            self._known[admission.row] = admission.token_ids
            self._known_counts[admission.row] = len(admission.token_ids)
            cells[:, 0] = np.arange(CELLS) + admission.row * self._strides[1]
            cells[:, 1] = self.sampler.admit(admission)
        return writes
