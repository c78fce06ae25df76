"""What the drafters that read only tokens share: each row's prompt and output, on the device."""

import torch
from torch import Tensor

from tokenjet.core.step import StepPlan
from tokenjet.drafters.base import Drafter, Sizes, StepView, Tokens
from tokenjet.kernels.ngram import record_tokens
from tokenjet.sampling.transfer import to_device


class History(Drafter):
    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        self.history = torch.zeros((sizes.rows, sizes.max_len), dtype=torch.int32, device=device)

    def prepare(self, view: StepView, plan: StepPlan) -> None:
        for admission in plan.admissions:
            if cached := plan.starts[plan.rows == admission.row].item():
                prefix = to_device(admission.token_ids[:cached], self.history.device)
                self.history[admission.row, :cached] = prefix

    def follow(self, view: StepView, tokens: Tokens, states: Tensor) -> None:
        """A rejected draft lies past its row's length, until a later step overwrites it."""
        record_tokens(self.history, *tokens)
