"""The stages of a step that a drafter may change, as they are without one."""

from dataclasses import dataclass

from torch import Tensor

from tokenjet.drafters.base import StepView
from tokenjet.kernels.prepare import prepare_inputs
from tokenjet.layers.paged import PagedBatch
from tokenjet.model.decoder import Decoder
from tokenjet.runner.graphs import GraphKey
from tokenjet.runner.recurrent import read_lists
from tokenjet.runner.state import StepOutput, Upload


@dataclass
class PlainStep:
    """`ModelRunner.run` calls the methods in this order."""

    view: StepView
    key: GraphKey
    sent: Upload[Tensor]
    lengths: Tensor  # by sequence

    def __post_init__(self) -> None:
        self.live = self.sent.live  # negative for the logits that pad a step with prompts
        self.reads_hidden = False  # `follow` needs the final hidden states of all tokens
        self._listed: Tensor | None = None  # for `prepare_inputs` to fill

    def prepare(self, embeddings: Tensor) -> tuple[Tensor, PagedBatch]:
        """The tokens' rows of `embeddings`, and their batch."""
        view, sent, key = self.view, self.sent, self.key
        sequences = sent.rows, self.lengths, sent.offsets, view.sampler.last_tokens, view.tables
        found, positions, slots = prepare_inputs(
            sent.token_ids, *sequences, embeddings, view.block_size, self._listed
        )
        chunks = read_lists(sent.recurrent, key) if len(sent.recurrent) else None
        group_slots = slots[:, : key.tokens].unbind()
        return found, PagedBatch(list(view.work), view.caches, positions, group_slots, chunks)

    def trunk(self, model: Decoder, residual: Tensor, batch: PagedBatch) -> Tensor:
        return model.trunk(residual, batch)

    def follow(self, batch: PagedBatch, hidden: Tensor) -> None:
        """Show a drafter what has run."""

    def sample(self, logits: Tensor) -> StepOutput:
        tokens = self.view.sampler.sample(logits, self.sent.rows, self.lengths)
        return StepOutput(logits, tokens, self.lengths)
