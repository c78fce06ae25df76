"""How many drafts a step should verify: the number that gives the most tokens for its cost."""

from typing import NamedTuple

import numpy as np

from tokenjet.core.step import NO_TOKEN, DraftLimits, Ints

_MEMORY = 0.85  # the weight that what was seen keeps at each later step
_LONGEST_MEMORY = 32  # in steps: so a probe counts for much, and not for all
_TRACE = 0.01  # of a success, so that a position that is never reached has a rate
_LEAST_GAIN = 1.02  # that drafts must promise
_PAYBACK_STEPS = 64  # within which a drafter must make up for catching up


class _Option(NamedTuple):
    drafts: int
    with_masks: bool
    share: float  # of the sequences, that get them
    cost: float
    charged: float  # with what drafts must gain beyond their cost


class DraftPolicy:
    """It counts, and never reads a clock, so the same requests make the same steps."""

    def __init__(self, limits: DraftLimits) -> None:
        self._costs, self._probe_share, most = limits.costs, limits.probe_share, limits.lengths[-1]
        # By number of drafts, and then by number of sequences, as far as those may have so many.
        self._step_costs = {
            drafts: np.interp(
                range(limits.most_tokens // (1 + drafts) + 1), limits.costs.sizes, row
            )
            for drafts, row in limits.costs.steps.items()
        }
        self.num_drafts = self.num_draft_tokens = self._steps = self._tokens_run = 0
        self.accepted = [0] * most  # by position, since the start
        self.with_masks = True  # masked rows get the drafts too, though the device waits for that
        self.forget()

    def forget(self) -> None:
        """Assume again that all drafts stand."""
        most = len(self.accepted)
        # By position, fading: the entries in which all before it stood, and those where it did too.
        self._chances, self._successes = [1.0] * most, [1.0] * most
        self._seen_at = [self._steps] * most
        self._gains = [float(drafts) for drafts in range(most + 1)]  # in tokens, by their number
        self._savings, self._probing = 0.0, False
        self._began_at, self._tokens_followed = self._steps, self._tokens_run  # the last drafts

    def choose(self, sequences: int, context_tokens: int, tokens_run: int, masked: int) -> int:
        """For a step of so many decodes, which read so many cached tokens in all.

        `tokens_run` counts all that the engine has run. It also settles `with_masks`.
        """
        self._steps, self._tokens_run, known = self._steps + 1, tokens_run, self._costs
        missed = min(tokens_run - self._tokens_followed, context_tokens)
        resumes = self._steps > self._began_at + 1
        catch_up = (known.catch_up + missed * known.missed_token) * resumes
        plain = self._step_costs[0]
        if sequences >= len(plain):
            return 0
        plain_cost = plain.item(sequences) + context_tokens * known.context_token
        options = [_Option(0, True, 0, plain_cost, plain_cost)]
        for drafts, by_size in self._step_costs.items():
            if drafts and sequences < len(by_size):
                per_token = known.context_token + drafts * known.drafted_context_token
                cost = by_size.item(sequences) + context_tokens * per_token
                charged = (cost + catch_up / _PAYBACK_STEPS) * _LEAST_GAIN
                if masked:
                    options.append(_Option(drafts, False, 1 - masked / sequences, cost, charged))
                    wait = known.mask_wait + masked * drafts * known.draft_mask
                    wait = max(wait - plain_cost * known.overlaps, 0)
                    cost, charged = cost + wait, charged + wait
                options.append(_Option(drafts, True, 1, cost, charged))
        best = max(options, key=lambda x: (1 + x.share * self._gains[x.drafts]) / x.charged)
        hoped = max(options, key=lambda x: (1 + x.share * x.drafts) / x.charged)
        self._probing = False
        if hoped > best:
            self._savings += self._probe_share * best.cost
            self._probing = self._savings >= hoped.charged - best.charged + catch_up
        drafts, self.with_masks, *_ = hoped if self._probing else best
        return drafts

    def begin(self) -> None:
        """The step has got the drafts that were chosen."""
        self._began_at, self._tokens_followed = self._steps, self._tokens_run
        if self._probing:
            self._savings = 0

    def record(self, token_ids: Ints) -> None:
        """Take the results of the entries that had room for drafts."""
        proposed = (token_ids != NO_TOKEN).sum(0).tolist()[1:]
        self.num_drafts += proposed[0]
        self.num_draft_tokens += sum(proposed)
        chances = len(token_ids)
        for i, stood in enumerate((token_ids >= 0).sum(0).tolist()[1:]):
            kept = _MEMORY ** min(max(self._steps - self._seen_at[i], 1), _LONGEST_MEMORY)
            self._chances[i] = self._chances[i] * kept + chances
            self._successes[i] = self._successes[i] * kept + stood
            self.accepted[i] += stood
            self._seen_at[i], chances = self._steps, stood
        reached, gain = 1.0, 0.0
        for i, successes in enumerate(self._successes):
            reached *= (successes + _TRACE) / (self._chances[i] + _TRACE)
            gain += reached
            self._gains[1 + i] = gain
