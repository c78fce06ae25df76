"""Which of `longrope`'s two sets of angles each row takes."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from tokenjet.core.step import Admission
from tokenjet.layers.paged import PagedBatch
from tokenjet.runner.setup import Setup


class ShortRows:
    """A row that is admitted within the short context ends there, or is admitted anew.

    Until then it reads the angles that `rope_table` puts behind the long ones.
    """

    def __init__(self, short_context: int, setup: Setup) -> None:
        self._short_context, self._shift = short_context, setup.max_len
        self._shifts = torch.zeros(setup.max_seqs + 1, dtype=torch.int32, device=setup.device)

    def admit(self, admissions: Sequence[Admission]) -> None:
        for admission in admissions:
            is_short = len(admission.token_ids) <= self._short_context
            self._shifts[admission.row].fill_(self._shift * is_short)

    def shift(self, batch: PagedBatch, rows: Tensor) -> PagedBatch:
        """For the model alone, as drafters read positions too. `rows` has each token's."""
        return replace(batch, positions=batch.positions + self._shifts[rows])
