"""How many drafts a step should verify: the number that gives the most tokens for its cost."""

import numpy as np

from tokenjet.core.step import NO_TOKEN, DraftLimits, Ints

_MEMORY = 0.85  # the weight that what was seen keeps at each later step
_LONGEST_MEMORY = 32  # in steps: so a probe counts for much, and not for all
_TRACE = 0.01  # of a success, so that a position that is never reached has a rate
_LEAST_GAIN = 1.02  # that drafts must promise
_PAYBACK_STEPS = 64  # within which a drafter must make up for catching up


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
        self.forget()

    def forget(self) -> None:
        """Assume again that all drafts stand."""
        most = len(self.accepted)
        # By position, fading: the entries in which all before it stood, and those where it did too.
        self._chances, self._successes = [1.0] * most, [1.0] * most
        self._seen_at = [self._steps] * most
        self._tokens_a_step = [1.0 + drafts for drafts in range(most + 1)]  # by number of drafts
        self._savings, self._probing = 0.0, False
        self._began_at, self._tokens_followed = self._steps, self._tokens_run  # the last drafts

    def choose(self, sequences: int, context_tokens: int, tokens_run: int) -> int:
        """For a step of so many decodes, which read so many cached tokens in all.

        `tokens_run` counts all that the engine has run.
        """
        self._steps, self._tokens_run, known = self._steps + 1, tokens_run, self._costs
        costs = {
            drafts: by_size.item(sequences)
            + context_tokens * (known.context_token + drafts * known.drafted_context_token)
            for drafts, by_size in self._step_costs.items()
            if sequences < len(by_size)
        }
        if len(costs) < 2:
            return 0
        missed = min(tokens_run - self._tokens_followed, context_tokens)
        catch_up = (known.catch_up + missed * known.missed_token) * (
            self._steps > self._began_at + 1
        )
        charged = {
            drafts: (cost + catch_up / _PAYBACK_STEPS) * _LEAST_GAIN if drafts else cost
            for drafts, cost in costs.items()
        }
        best = max(charged, key=lambda drafts: self._tokens_a_step[drafts] / charged[drafts])
        hoped = max(charged, key=lambda drafts: (1 + drafts) / charged[drafts])
        self._probing = False
        if hoped > best:
            self._savings += self._probe_share * costs[best]
            self._probing = self._savings >= charged[hoped] - charged[best] + catch_up
        return hoped if self._probing else best

    def begin(self) -> None:
        """The step has got the drafts that were chosen."""
        self._began_at, self._tokens_followed = self._steps, self._tokens_run
        if self._probing:
            self._savings = 0

    def record(self, token_ids: Ints) -> None:
        """Take the decodes' results of a step with drafts."""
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
            self._tokens_a_step[1 + i] = 1 + gain
