"""Writes a step's result into the rows, and says what it means for each request."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from tokenjet.core.messages import Finished, Started, StepUpdate, TokenScores
from tokenjet.core.step import NO_TOKEN, NON_FINITE, Scores, StepPlan, StepResult
from tokenjet.scheduler.cache.pool import Indices
from tokenjet.scheduler.rows import Rows


@dataclass(frozen=True, slots=True)
class Step:
    """A plan, and whose each of its entries is."""

    plan: StepPlan
    rows: Indices
    tickets: NDArray[np.int64]
    drafts: Indices | None = None  # by entry, if any has some


def record(state: Rows, step: Step, result: StepResult) -> tuple[StepUpdate, list[int]]:
    """The update, and the rows whose logits were not finite. Skips rows that changed hands."""
    update, non_finite = StepUpdate(), []
    current = state.tickets[step.rows] == step.tickets
    for entry, scores in result.prompt_scores.items():
        if current[entry] and np.isnan(scores.logprobs).any():
            non_finite.append(int(step.rows[entry]))
            current[entry] = False
        elif current[entry]:
            sequence = state.sequences[int(step.rows[entry])]
            assert sequence.prompt_scores is not None and sequence.prompt_logprobs is not None
            sequence.prompt_scores += _positions(scores, slice(None), sequence.prompt_logprobs)

    cells, rows, lengths = _locate_tokens(state, step, result, current & step.plan.samples)
    tokens = result.token_ids.take(cells)
    state.token_ids[rows, lengths] = tokens
    lengths += 1
    state.known[rows] = lengths  # of a row's several, the last stays
    (due,) = np.logical_or(state.enders.take(tokens), lengths == state.alarms[rows]).nonzero()
    if len(due):
        for i in due.tolist():
            row, token, length = rows.item(i), tokens.item(i), lengths.item(i)
            if length > state.known.item(row):  # behind the request's end
                continue
            if token == NON_FINITE:
                non_finite.append(row)
                state.known[row] = length - 1
            else:
                _report_event(state, row, token, length, update)
        if non_finite or step.drafts is not None:
            kept = lengths <= state.known[rows]
            cells, rows, tokens = cells[kept], rows[kept], tokens[kept]

    if result.pooled is not None:
        vectors = dict(zip(state.request_ids[rows].tolist(), result.pooled[cells], strict=True))
        update.finished = [
            Finished(ended.id, "stop", ended.token_ids, pooled=vectors[ended.id].tobytes())
            for ended in update.finished
        ]
        return update, non_finite
    state.num_generated += len(tokens)
    if state.num_streamed:
        streamed = state.streamed[rows]
        cells, rows = cells[streamed], rows[streamed]
        update.request_ids = state.request_ids[rows].tolist()
        update.token_ids = tokens[streamed].tolist()
        if result.scores is not None:
            _report_scores(state, rows, cells, result.scores, update)
    return update, non_finite


def _locate_tokens(
    state: Rows, step: Step, result: StepResult, sampled: NDArray[np.bool_]
) -> tuple[Indices, Indices, Indices]:
    """Each token's flat index in the result, its row and its position. Settles what was drafted."""
    (entries,), width = sampled.nonzero(), result.token_ids.shape[1]
    rows = step.rows if len(entries) == len(sampled) else step.rows[entries]
    if step.drafts is None:
        return entries if width == 1 else entries * width, rows, state.known[rows]
    which, columns = (result.token_ids.take(entries, 0) > NO_TOKEN).nonzero()
    drafts, owners = step.drafts[entries], rows[which]
    state.unverified[rows] -= drafts
    state.planned[rows] -= 1 + drafts - np.bincount(which, minlength=len(rows))
    return entries[which] * width + columns, owners, state.known[owners] + columns


def _report_event(state: Rows, row: int, token: int, length: int, update: StepUpdate) -> None:
    sequence = state.sequences[row]
    request, start = sequence.request, sequence.num_prompt_tokens
    if length == start + 1:
        state.alarms[row] = sequence.max_len
        cached, queued = sequence.num_cached_tokens, sequence.queue_seconds or 0.0
        update.started.append(Started(request.id, cached, queued, sequence.prompt_scores))
        sequence.prompt_scores = None
    stopped = token in request.end_token_ids
    if stopped or length == sequence.max_len:
        state.known[row] = length
        token_ids = [] if request.stream else state.token_ids[row, start:length].tolist()
        update.finished.append(Finished(request.id, "stop" if stopped else "length", token_ids))


def _report_scores(
    state: Rows, rows: Indices, cells: Indices, scores: Scores, update: StepUpdate
) -> None:
    by_count: dict[int, list[int]] = {}
    for index, row in enumerate(rows.tolist()):
        if (count := state.sequences[row].request.params.logprobs) is not None:
            by_count.setdefault(count, []).append(index)
    for count, asked in by_count.items():
        update.logprobs.update(zip(asked, _positions(scores, cells[asked], count), strict=True))


def _positions(scores: Scores, which: slice | Indices, count: int) -> list[TokenScores]:
    """The chosen positions, each with `count` alternatives."""
    token_ids = scores.token_ids[which, : 1 + count].tolist()
    logprobs = scores.logprobs[which, : 1 + count].tolist()
    return list(map(TokenScores, token_ids, logprobs, scores.ranks[which].tolist()))
