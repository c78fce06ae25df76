"""A runner without a model, whose KV cache holds a hash of each token's whole prefix.

Each step reads back every slot that attention would, so a block that was evicted, shared wrongly
or overwritten fails at once. The next token is a function of that hash and the seed, which lets
`continuation` say what any request must produce without a scheduler.
"""

import numpy as np

from tokenjet.core.step import NO_TOKEN, CacheGroup, Limits, Scores, StepResult

TOP = 20


def chain(state, token):
    return (state * 1_000_003 + int(token) + 1) % (2**61 - 1)


def draw(state, seed, vocab_size):
    return hash((state, seed)) % vocab_size


def logprob(state):
    return -(state % 1024) / 64


def prefix_states(tokens):
    states = [0]
    for token in tokens:
        states.append(chain(states[-1], token))
    return states[1:]


def continuation(prompt, seed, max_tokens, end_token_ids, vocab_size):
    state, tokens = prefix_states(prompt)[-1], []
    while len(tokens) < max_tokens and not (tokens and tokens[-1] in end_token_ids):
        tokens.append(draw(state, seed, vocab_size))
        state = chain(state, tokens[-1])
    return tokens


def least_blocks(max_model_len, step_tokens, block_size, windows):
    """The smallest pool that a runner may settle on."""
    whole = -(-max_model_len // block_size)
    return sum(min(whole, -(-(w + step_tokens) // block_size) + 1) if w else whole for w in windows)


def make_limits(
    max_model_len=128, rows=8, step_tokens=32, block_size=4, blocks=256, windows=(0,), vocab_size=50
):
    groups = tuple(CacheGroup("sliding" if window else "full", window) for window in windows)
    return Limits(max_model_len, rows, step_tokens, block_size, blocks, groups, vocab_size)


class Pending:
    def __init__(self, runner, result):
        self.runner, self.result = runner, result

    def wait(self):
        self.runner.outstanding.discard(self)
        return self.result


class SimulatedRunner:
    def __init__(self, limits):
        self.limits = limits
        self.slots = [None] * (limits.num_blocks * limits.block_size)
        self.tables = {}
        self.rows = {}
        self.plans = []
        self.outstanding = set()
        self.closed = self.drafted = False

    def choose(self, admission, tokens, state, allowed):
        """The token that a row samples. `allowed` is None unless the row is constrained."""
        if allowed is None:
            return draw(state, admission.seed, self.limits.vocab_size)
        return int(allowed[draw(state, admission.seed, len(allowed))])

    def forward(self, plan):
        self.plans.append(plan)
        for admission in plan.admissions:
            tokens = admission.token_ids.tolist()
            self.rows[admission.row] = admission, tokens, prefix_states(tokens)
            self.tables[admission.row] = {}
        self.check_shape(plan)
        for group, row, index, block in plan.block_writes.tolist():
            assert 0 <= block < self.limits.num_blocks
            self.tables[row][group, index] = block
        self.spans, self.written = [], set()
        for row, start, count in np.stack((plan.rows, plan.starts, plan.counts), 1).tolist():
            admission, tokens, states = self.rows[row]
            most = admission.num_prompt_tokens + (admission.params.max_tokens or 2**31)
            assert start + count < most
            drafts = 0
            if start >= len(admission.token_ids):  # a decode, whose length only the device knows
                self.drafted |= count > 1
                assert start == len(tokens) - 1 or (self.drafted and start >= len(tokens))
                start, count, drafts = len(tokens) - 1, 1, count - 1
            self.spans.append((row, start, start + count, drafts))
            for position in range(start, start + count + drafts):
                self.write(row, position, states[position] if position < start + count else None)
        for row, start, end, _ in self.spans:
            states = self.rows[row][2]
            for index, group in enumerate(self.limits.cache_groups):
                for position in range(max(start - group.window + 1, 0) if group.window else 0, end):
                    assert self.slots[self.slot(row, index, position)] == (index, states[position])
        if plan.shares is not None:
            sharers = [self.spans[entry] for entry in plan.shares.nonzero()[0]]
            assert len(sharers) > 1 and (plan.counts[plan.shares] == 1).all()
            assert all(plan.shared_tokens < span[1] for span in sharers)
            for index, group in enumerate(self.limits.cache_groups):
                for position in range(0 if group.window else plan.shared_tokens):
                    assert len({self.slot(span[0], index, position) for span in sharers}) == 1

    def write(self, row, position, state):
        for group in range(len(self.limits.cache_groups)):
            slot = self.slot(row, group, position)
            assert slot not in self.written
            self.written.add(slot)
            self.slots[slot] = group, state

    def wait_for_drafts(self):
        raise AssertionError("masks need no wait in a step without drafts")

    def sample(self, masks):
        plan, allowed = self.plans[-1], {}
        if masks is not None:
            bits = np.unpackbits(masks.bits.view(np.uint8), axis=1, bitorder="little")
            allowed = dict(zip(masks.cells.tolist(), map(np.flatnonzero, bits), strict=True))
        shape = len(plan.rows), 1 + max(span[3] for span in self.spans)
        sampled, contexts, prompt_scores = np.full(shape, NO_TOKEN), np.zeros(shape, object), {}
        for entry, (row, start, end, drafts) in enumerate(self.spans):
            admission, tokens, states = self.rows[row]
            assert plan.samples[entry] == (end == len(tokens))
            if admission.prompt_logprobs is not None and start < admission.num_prompt_tokens:
                scored = tokens[start + 1 : min(end + 1, admission.num_prompt_tokens)]
                prompt_scores[entry] = self.scores(scored, states[start : start + len(scored)])
            sampled[entry, 0] = -(10**9)
            for column in range(plan.samples[entry] * (1 + states[-1] % (1 + drafts))):
                if column:  # the draft was right, and so is its KV
                    self.written.clear()
                    self.write(row, len(tokens) - 1, states[-1])
                token = self.choose(admission, tokens, states[-1], allowed.get(entry))
                sampled[entry, column], contexts[entry, column] = token, states[-1]
                tokens.append(token)
                states.append(chain(states[-1], token))
        asked = any(self.rows[row][0].params.logprobs is not None for row in plan.rows.tolist())
        scores = self.scores(sampled.ravel(), contexts.ravel()) if asked else None
        pending = Pending(self, StepResult(sampled.astype(np.int32), scores, prompt_scores))
        self.outstanding.add(pending)
        assert len(self.outstanding) <= 2
        return pending

    def close(self):
        self.closed = True

    def check_shape(self, plan):
        assert 0 < plan.counts.sum() <= self.limits.max_num_batched_tokens
        assert plan.counts.min() > 0
        assert len(set(plan.rows.tolist())) == len(plan.rows)
        assert plan.rows.max() < self.limits.max_num_seqs
        singles = int((plan.counts == 1).sum())
        assert (plan.counts[:singles] == 1).all() and (np.diff(plan.starts[:singles]) <= 0).all()
        assert len({tuple(cell[:3]) for cell in plan.block_writes.tolist()}) == len(
            plan.block_writes
        )
        for array in (plan.rows, plan.starts, plan.counts, plan.block_writes):
            assert array.dtype == np.int32

    def slot(self, row, group, position):
        index, offset = divmod(position, self.limits.block_size)
        return self.tables[row][group, index] * self.limits.block_size + offset

    def scores(self, tokens, states):
        """The given token ranks 21st, behind tokens 0 to 19."""
        ids = np.array([[token, *range(TOP)] for token in tokens], np.int32).reshape(-1, 1 + TOP)
        values = [[logprob(state), *(-i / 64 for i in range(TOP))] for state in states]
        logprobs = np.array(values, np.float32).reshape(-1, 1 + TOP)
        return Scores(ids, logprobs, np.full(len(tokens), TOP + 1, np.int32))
