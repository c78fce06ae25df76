"""Each request's row of device state, and the one upload a step makes."""

import math
from bisect import bisect_right
from collections.abc import Callable
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokenjet.core.speculative import MOST_DRAFTS
from tokenjet.core.step import NO_TOKEN, Ints, StepPlan
from tokenjet.kernels.attention.prefill import list_tiles, tile_tokens
from tokenjet.kernels.attention.splits import LatentSplitter, Splitter, list_pieces
from tokenjet.kernels.host_copy import host_copy
from tokenjet.kernels.latent import attention as latents
from tokenjet.kernels.launch import cdiv
from tokenjet.kernels.prepare import update_state
from tokenjet.layers.paged import AttentionWork
from tokenjet.runner import recurrent
from tokenjet.runner.graphs import Decodes, GraphKey
from tokenjet.runner.memory import CacheLayout
from tokenjet.runner.ring import Slot, prefixes, ring
from tokenjet.sampling.sampler import CELLS, Sampler
from tokenjet.sampling.transfer import to_device
from tokenjet.scheduler.cache.recurrent import SNAPSHOTS_PER_CHUNK

A = TypeVar("A")

_MOST_WRITES = 1 << 14
_GRAIN = 512  # uploads are rounded up to this many int32, so that few lengths occur


class Upload(NamedTuple, Generic[A]):
    """The parts of a step's upload, padded to its key. All zeros is a step of nothing."""

    num_writes: A
    prefix: A  # its length, and a row that holds it
    rows: A
    starts: A  # -1 where the device knows better
    offsets: A  # of each sequence's tokens, and then of the padding
    counts: A  # with drafts: the places that each decode may use, and 0 for a chunk
    lasts: A  # for steps with prompts: the tokens that get logits, for each sequence and column
    live: A  # negative for those that are padding
    token_ids: A  # -1 for the token that the row sampled last
    pieces: A  # this list and the next two: for each shape of heads in turn
    merges: A
    tiles: A
    recurrent: A
    writes: A  # the flat index and the new value of each cell of the state that changes


def rows_by_token(sent: Upload[Tensor]) -> Tensor:
    """Padding gets some row."""
    if not (len(sent.lasts) or len(sent.counts)):  # it has neither prompts nor drafts
        return sent.rows
    tokens = torch.arange(len(sent.token_ids), dtype=torch.int32, device=sent.rows.device)
    return sent.rows[torch.searchsorted(sent.offsets[:-1], tokens, right=True) - 1]


class Verified(NamedTuple):
    """What a step with drafts ran, by sequence and column. Chunks and padding have length 0."""

    token_ids: Tensor
    lengths: Tensor
    updates: Tensor | None  # for the recurrent layers


class StepOutput(NamedTuple):
    """By sequence, padding included. With drafts, by sequence and then by column."""

    logits: Tensor
    tokens: Tensor
    lengths: Tensor
    hidden: Tensor | None = None  # by token if all were kept, or else by sequence for a pooler
    verified: Verified | None = None


class Division(NamedTuple):
    """How attention is to divide a step's entries that are no longer chunks, which come first."""

    key: GraphKey
    pieces: list[Ints]  # by shape of heads
    shares: NDArray[np.bool_]
    prefix: tuple[int, int]


class _Divider(NamedTuple):
    """Divides attention's work for the layers of one shape of heads."""

    splitter: Splitter | LatentSplitter
    tile_tokens: int
    window: int  # above 0: they read no more keys than this
    shares_prefix: bool  # they read it once for all sequences

    def most_tiles(self, key: GraphKey) -> int:
        return (key.tokens - key.sequences) // self.tile_tokens + key.sequences


class DeviceState:
    """A row has the sampler's cells, a block table for each KV group, and its length.

    The last row belongs to the sequences that pad a graph.
    """

    def __init__(self, layout: CacheLayout, vocab_size: int) -> None:
        setup, num_groups = layout.setup, len(layout.groups)
        unit = math.lcm(4, *(group.span for group in layout.groups))
        pages, states = cdiv(setup.max_len, setup.block_size), 1 + SNAPSHOTS_PER_CHUNK
        table_cells = cdiv(max(pages, states * layout.state_blocks), unit) * unit
        self._recurs, self._invariant = layout.state_blocks > 0, setup.invariant
        shape = setup.max_seqs + 1, CELLS + num_groups * table_cells
        self._strides = np.array([table_cells, shape[1], 1, 0], np.int32)  # for `block_writes`
        self._sampler_cells = np.arange(shape[0])[:, None] * shape[1] + np.arange(CELLS)
        self._padding_row = setup.max_seqs
        self._cells = torch.zeros(shape, dtype=torch.int32, device=setup.device)
        self.lengths = self._cells.new_zeros(shape[0])
        self.tables = self._cells[:, CELLS:].unflatten(1, (num_groups, -1))
        self.sampler = Sampler(self._cells[:, :CELLS], vocab_size, setup.logprobs_mode)

        queries = self._cells.new_empty(0, dtype=setup.dtype)
        keys = self._cells.new_empty(0, dtype=setup.cache_dtype)
        self._dividers = [
            _Divider(
                (LatentSplitter if latent else Splitter)(keys.view(0, *page)),
                latents.tile_tokens(queries) if latent else tile_tokens(queries, group, page[-1]),
                layout.window_of(i) if len(layout.shapes) > 1 else 0,
                not latent,
            )
            for i, (page, group, latent) in enumerate(layout.shapes)
        ]
        ones = np.ones(setup.max_seqs, np.int32)
        self._whole, unused = np.empty((2, len(ones), 4), np.int32)  # pieces, one a sequence
        list_pieces(ones, ones == 0, self._whole, unused)
        self._spans: Callable[[GraphKey], Upload[slice]] = lru_cache(1024)(self._lay_out)
        self._views = lru_cache(4096)(self._cut)
        largest = GraphKey(
            setup.max_tokens, max(setup.max_seqs, 2), True, Decodes.SHARED, MOST_DRAFTS
        )
        self._buffer = self._cells.new_zeros(self._spans(largest).writes.stop + _GRAIN)
        self._ring, self._first = ring(len(self._buffer), setup.device), prefixes(self._buffer)
        self._held = b""  # what `_buffer` starts with, if that is known

        # Known tokens stay on the host and travel with the step that runs them.
        self._known: list[Ints] = [np.zeros(0, np.int32)] * shape[0]
        self._known_counts = np.zeros(shape[0], np.int32)

    def divide(self, plan: StepPlan) -> Division:
        """The exact key of a step, and the pieces for its decoding sequences."""
        count, prompts = len(plan.rows), plan.counts.item(-1) > 1
        if drafts := plan.num_drafts:
            decoding = count - plan.num_chunks
            tokens = decoding * (1 + drafts) + sum(plan.counts[decoding:].tolist())
            tokens = max(tokens, count * (1 + drafts))
            key = GraphKey(tokens, count, plan.num_chunks > 0, Decodes.SPLIT, drafts)
            ends = (plan.starts + plan.counts)[:decoding]
            split = [
                splitter.count_pieces(ends.clip(max=window) if window else ends, count)
                for splitter, _, window, _ in self._dividers
            ]
            return Division(key, split, np.zeros(decoding, bool), (0, 0))
        decoding = bisect_right(plan.counts, 1) if prompts else count
        tokens = decoding + sum(plan.counts[decoding:].tolist())
        shares, shared = np.zeros(decoding, bool), 0
        if not decoding:
            nothing = [plan.starts[:0]] * len(self._dividers)
            return Division(GraphKey(tokens, count, True, Decodes.NONE), nothing, shares, (0, 0))
        own = keys = plan.starts[:decoding] + 1
        if plan.shares is not None:
            shares, shared = plan.shares[: len(keys)], plan.shared_tokens
            own = keys - shared * shares
        row = plan.rows.item(shares.argmax())
        pieces, decodes = [], Decodes.SHARED if shared else Decodes.WHOLE
        for splitter, _, window, shares_prefix in self._dividers:
            read = np.minimum(keys, window) if window else own if shares_prefix else keys
            pieces.append(splitter.count_pieces(read, count))
            if not shared and pieces[-1].max() > 1:
                decodes = Decodes.SPLIT
        return Division(GraphKey(tokens, count, prompts, decodes), pieces, shares, (shared, row))

    def upload(self, plan: StepPlan, division: Division, key: GraphKey) -> None:
        """Send `plan`, padded to `key`."""
        writes = self._collect_writes(plan)
        if len(writes) > _MOST_WRITES:  # many long prefix hits at once
            cells, values = to_device(writes, self._cells.device).unbind(1)
            self._cells.view(-1).index_copy_(0, cells.long(), values)
            writes = writes[:0]
        staged, count = next(self._ring), len(plan.rows)
        head, to = self._views(staged, key)
        head.fill(0)  # between the parts too, for the comparison in `_send`
        to.num_writes[0], to.writes[: writes.size] = len(writes), writes.ravel()

        to.rows[:count] = plan.rows
        to.starts.fill(-1)
        to.token_ids.fill(-1)
        np.add.accumulate(plan.spans, out=to.offsets[1 : count + 1])
        if count < key.sequences:
            to.rows[count:], to.starts[count:] = self._padding_row, 0
            to.offsets[count + 1 :] = to.offsets[count]
        for i in (plan.starts < self._known_counts.take(plan.rows)).nonzero()[0].tolist():
            to.starts[i] = start = plan.starts.item(i)
            known = self._known[plan.rows.item(i)][start : start + plan.counts.item(i)]
            first = to.offsets.item(i)
            to.token_ids[first : first + len(known)] = known
        decoding, columns = len(division.shares), 1 + key.drafts
        if key.drafts:
            to.counts[:decoding] = plan.counts[:decoding]
            unused = np.arange(columns) >= plan.counts[:decoding, None]
            to.token_ids[: unused.size][unused.ravel()] = NO_TOKEN

        by_shape = len(self._dividers), -1, 4
        if key.decodes >= Decodes.SPLIT:
            pieces, merges = to.pieces.reshape(by_shape), to.merges.reshape(by_shape)
            if division.key.decodes < Decodes.SPLIT:  # as in most large steps with prompts
                pieces[:, :decoding] = self._whole[:decoding]
            else:
                for i, counts in enumerate(division.pieces):
                    list_pieces(counts, division.shares, pieces[i], merges[i])
            to.prefix[:] = division.prefix
        if key.prompts:
            to.live.fill(-1)
            if placed := decoding * columns:
                to.lasts[:placed], to.live[:placed] = np.arange(placed), 0
            firsts = slice(placed, count * columns, columns)  # of the chunks' columns
            to.lasts[firsts], to.live[firsts] = to.offsets[decoding + 1 : count + 1] - 1, 0
            lists, at = to.tiles.reshape(by_shape), slice(decoding, count)
            chunks = to.offsets[at], plan.counts[at], plan.starts[at], plan.rows[at]
            for i, divider in enumerate(self._dividers):
                tiles = list_tiles(*chunks, divider.tile_tokens)
                lists[i, : len(tiles)] = tiles
        if self._has_chunks(key):
            first = 0 if self._invariant else len(division.shares)
            recurrent.write_lists(to.recurrent, key, plan, to.offsets, first)
        self._send(staged, len(head) + writes.size, key)

    def _send(self, staged: Slot, size: int, key: GraphKey) -> None:
        """Most decode steps repeat the last upload, and a copy between graphs idles the GPU."""
        held, self._held, sent = self._held, b"", cdiv(size, _GRAIN) * _GRAIN
        if not key.decodes:  # the GPU probably waits for this step, and a memcpy is enqueued sooner
            self._first(sent).copy_(staged.first(sent), non_blocking=True)
            return
        if (content := staged.array[:size].tobytes()) != held:
            host_copy(self._first(sent), staged.first(sent))
        self._held = b"" if key.drafts else content  # only drafters write to the buffer

    @torch.inference_mode()
    def upload_nothing(self) -> None:
        """A step that suits every key, and writes no KV. It spoils row 0's last token."""
        self._held = b""
        self._buffer.zero_()

    def begin(self, key: GraphKey) -> tuple[Upload[Tensor], Tensor, list[AttentionWork]]:
        """Apply the upload to the state. Returns it, the sequences' new lengths, and their work."""
        sent = Upload(*(self._buffer[span] for span in self._spans(key)))
        lengths, decode_lengths = update_state(
            self._cells,
            sent.writes.view(-1, 2),
            sent.num_writes,
            self.lengths,
            sent.rows,
            sent.starts,
            sent.offsets,
        )
        split, work = key.decodes >= Decodes.SPLIT, list[AttentionWork]()

        def listed(lists: Tensor, length: int) -> Tensor:
            return lists.view(len(self._dividers), -1, 4)[len(work), :length]

        for divider in self._dividers:
            most_pieces = divider.splitter.most_pieces(key.sequences)
            work.append(
                AttentionWork(
                    rows=sent.rows,
                    decode_lengths=decode_lengths if key.decodes else None,
                    pieces=listed(sent.pieces, most_pieces) if split else None,
                    merges=listed(sent.merges, key.sequences) if split else None,
                    prefix=sent.prefix if key.decodes == Decodes.SHARED else None,
                    tiles=listed(sent.tiles, divider.most_tiles(key)) if key.prompts else None,
                )
            )
        return sent, lengths, work

    def _has_chunks(self, key: GraphKey) -> bool:
        """For recurrent layers. Under invariance, a decode is a chunk of one token."""
        return self._recurs and (key.prompts or self._invariant)

    def _lay_out(self, key: GraphKey) -> Upload[slice]:
        """Each part starts on a 16-byte boundary, or kernels would be compiled twice."""
        count, split = key.sequences, key.decodes >= Decodes.SPLIT
        cells = 4 * len(self._dividers)
        sizes = Upload(
            num_writes=1,
            prefix=2,
            rows=count,
            starts=count,
            offsets=count + 1,
            counts=count * (key.drafts > 0),
            lasts=count * (1 + key.drafts) * key.prompts,
            live=count * (1 + key.drafts) * key.prompts,
            token_ids=key.tokens,
            pieces=cells * max(d.splitter.most_pieces(count) for d in self._dividers) * split,
            merges=cells * count * split,
            tiles=cells * max(d.most_tiles(key) for d in self._dividers) * key.prompts,
            recurrent=recurrent.count_cells(key) * self._has_chunks(key),
            writes=2 * _MOST_WRITES,
        )
        spans, start = [], 0
        for size in sizes:
            spans.append(slice(start, start + size))
            start += cdiv(size, 4) * 4
        return Upload(*spans)

    def _cut(self, staged: Slot, key: GraphKey) -> tuple[Ints, Upload[Ints]]:
        """All that comes before the writes, and each part."""
        spans = self._spans(key)
        return staged.array[: spans.writes.start], Upload(*(staged.array[span] for span in spans))

    def _collect_writes(self, plan: StepPlan) -> Ints:
        blocks = plan.block_writes
        writes = np.empty((len(blocks) + CELLS * len(plan.admissions), 2), np.int32)
        if len(blocks):
            writes[: len(blocks), 0] = blocks.dot(self._strides) + CELLS
            writes[: len(blocks), 1] = blocks[:, 3]
        if plan.admissions:
            rows, cells = [], bytearray()
            for admission in plan.admissions:
                rows.append(row := admission.row)
                cells += self.sampler.admit(admission)
                self._known[row] = admission.token_ids
                self._known_counts[row] = len(admission.token_ids)
            writes[len(blocks) :, 0] = self._sampler_cells.take(rows, 0).ravel()
            writes[len(blocks) :, 1] = memoryview(cells).cast("i")
        return writes
