"""Drafts from the request's own prompt and output, for answers that copy or edit."""

import torch

from tokenjet.core.speculative import SpeculativeConfig
from tokenjet.drafters.base import Drafts, Sizes, StepView
from tokenjet.drafters.history import History
from tokenjet.kernels.ngram import match_ngrams


class Ngram(History):
    def __init__(self, config: SpeculativeConfig, sizes: Sizes, device: torch.device) -> None:
        super().__init__(sizes, device)
        self._lengths = config.prompt_lookup_min, config.prompt_lookup_max

    def propose(self, view: StepView, drafts: Drafts) -> None:
        match_ngrams(*drafts, view.sampler.last_tokens, self.history, *self._lengths)
