"""LoRA adapters on one device: a few in its slots, and all of them in host memory."""

from __future__ import annotations

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokenjet.checkpoint.adapters import AdapterLayout, Parts
from tokenjet.core.errors import CheckpointError, RequestError
from tokenjet.core.settings import EngineSettings
from tokenjet.core.step import StepPlan
from tokenjet.kernels.launch import cdiv
from tokenjet.kernels.lora import lora_expand, lora_lookup
from tokenjet.layers.adapted import Adapted
from tokenjet.layers.linear import Linear
from tokenjet.model.decoder import Decoder
from tokenjet.runner.graphs import GraphKey
from tokenjet.runner.ring import ring
from tokenjet.runner.setup import Setup
from tokenjet.source import ModelSource
from tokenjet.source.adapter import open_adapter

if TYPE_CHECKING:
    from tokenjet.parallel.group import Group

# While a step reads this many weights, the host can send one value, even beside 4-bit weights.
_WEIGHTS_PER_COPIED = 512
_LEAST_PIECE = 1 << 22  # in values: about what it sends during the shortest of steps


class AdaptedModels(NamedTuple):
    """One model and one set of slots. They differ in what a row of their inputs is."""

    by_token: Decoder
    by_sequence: Decoder
    scoring: Decoder  # tokens of one prompt


class _Packed(NamedTuple):
    row: Tensor
    digest: bytes
    has_head: bool


class Adapters:
    """The scheduler says which adapter has which slot. With a `group`, all ranks make each call."""

    def __init__(
        self,
        model: Decoder,
        source: ModelSource,
        settings: EngineSettings,
        setup: Setup,
        group: Group | None,
    ) -> None:
        self._setup, self._group, self._download_dir = setup, group, settings.download_dir
        linears: list[Parts] = []

        def note(linear: Linear) -> Linear:
            linears.append(linear.parts)
            return linear

        _map_linears(model, note)
        self._layout = layout = AdapterLayout(source, linears, settings.max_lora_rank)
        self.launches = 3 * len(linears)  # the most that they add to a step
        self._bank = torch.zeros(
            settings.max_loras, layout.size, dtype=setup.dtype, device=setup.device
        )
        self._held = [(0, 0)] * settings.max_loras  # the id in each slot, and its values so far
        weights = sum(math.prod(part.shape) for parts in linears for part in parts)
        self._piece = max(weights // _WEIGHTS_PER_COPIED, _LEAST_PIECE)
        self.pieces = cdiv(layout.size, self._piece)
        self._copies = torch.cuda.Stream(setup.device) if self._bank.is_cuda else None
        self._copying: set[int] = set()  # slots whose copies no step has waited for
        self._packed: dict[int, Future[_Packed]] = {}
        self._reader = ThreadPoolExecutor(1, "tokenjet-adapters")

        # Each list starts on a 16-byte boundary, or kernels would be compiled twice.
        sizes = [cdiv(n, 4) * 4 for n in [max(setup.max_seqs, setup.max_tokens)] * 4]
        self._ends = np.cumsum(sizes[:-1])
        self._lists = torch.full((sum(sizes),), -1, dtype=torch.int32, device=setup.device)
        by_sequence, heads, self._by_token, self._token_rows = self._lists.split(sizes)
        self._scored = torch.full_like(self._by_token, -1)
        self._ring, self._sent = ring(sum(sizes), setup.device), b""
        self._row_slots = np.full(setup.max_seqs, -1, np.int32)
        # Few adapters have the head, whose B is as large as those of three or four layers.
        self._head = model.lm_head.parts
        self._head_slots = np.full(settings.max_loras + 1, -1, np.int32)  # the last is for -1

        @cache
        def tensors(parts: Parts) -> tuple[Tensor, Tensor, Tensor]:
            return *layout.matrices(self._bank, parts), layout.modules(parts).to(setup.device)

        def adapt(slots: Tensor, head_slots: Tensor) -> Any:
            def change(linear: Any) -> Any:
                own = head_slots if linear is model.lm_head else slots
                return replace(linear, weight=Adapted(linear.weight, *tensors(linear.parts), own))

            return _map_linears(model, change)

        lists = (self._by_token, heads), (by_sequence, heads), (self._scored, self._scored)
        self.models = AdaptedModels(*(adapt(*pair) for pair in lists))
        self._embeddings = tensors(layout.embeddings) if layout.embeddings else None
        self._embedding_scale = model.spec.embedding_scale

    def read(self, adapter: int, path: str) -> None:
        """Start to read an adapter into host memory. Steps go on meanwhile."""
        self._packed[adapter] = self._reader.submit(self._pack, path)

    def is_read(self, adapter: int) -> bool:
        return self._packed[adapter].done()

    def accept(self, adapter: int) -> bytes:
        """Wait for it, and return its digest. Raises `RequestError` unless all ranks have it."""
        digest, problem = b"", ""
        try:
            digest = self._packed[adapter].result().digest
        except Exception as error:  # it has touched nothing that a step uses
            explained = isinstance(error, CheckpointError | OSError)
            problem = str(error) if explained else f"The adapter could not be read: {error!r}."
        own = [digest.hex(), problem.encode(errors="replace").decode()]
        outcomes = self._group.gather(own) if self._group else [own]
        problems = [problem for _, problem in outcomes if problem]
        if problems or any(theirs != own[0] for theirs, _ in outcomes):
            self.drop(adapter)
            differ = "The ranks read different adapters. Put the same files on each machine."
            raise RequestError(next(iter(problems), differ), "lora_path")
        return digest

    def drop(self, adapter: int) -> None:
        if packed := self._packed.pop(adapter, None):
            packed.cancel()

    def admit(self, plan: StepPlan) -> bool:
        """Make a step wait for its slots to be whole, and say whether it has an adapter at all."""
        for admission in plan.admissions:
            self._row_slots[admission.row] = slot = admission.adapter_slot
            if admission.adapter:
                self._fill(slot, admission.adapter, self._layout.size)
            if self._copies and slot in self._copying:
                torch.cuda.current_stream().wait_stream(self._copies)
                self._copying.clear()
        # Beside adapters a GEMM rounds before its activation, so under invariance it always does.
        return self._setup.invariant or bool(self._row_slots.take(plan.rows).max() >= 0)

    def fill_piece(self, slot: int, adapter: int) -> None:
        """Copy beside a step. Call it after the step's uploads, which would queue behind it."""
        self._fill(slot, adapter, self._piece)

    def upload(self, plan: StepPlan, key: GraphKey) -> None:
        """Send each token's slot, unless the last step had the same."""
        slots = self._row_slots.take(plan.rows)
        counts, by_logits = plan.spans, slots.repeat(1 + key.drafts)
        heads = self._head_slots.take(by_logits)
        sent = by_logits.tobytes() + heads.tobytes() + counts.tobytes() + plan.rows.tobytes()
        if sent == self._sent:
            return
        staged, self._sent = next(self._ring), b""
        staged.array[:] = -1
        lists = by_logits, heads, slots.repeat(counts), plan.rows.repeat(counts)
        for out, values in zip(np.split(staged.array, self._ends), lists, strict=True):
            out[: len(values)] = values
        self._lists.copy_(staged.first(len(staged.array)), non_blocking=True)
        self._sent = sent

    def add_embeddings(self, residual: Tensor, token_ids: Tensor, last_tokens: Tensor) -> None:
        """An id of -1 stands for the token that its row sampled last."""
        if self._embeddings is None:
            return
        (a, b, modules), count = self._embeddings, len(residual)
        rows, slots = self._token_rows[:count], self._by_token[:count]
        low = lora_lookup(token_ids, rows, last_tokens, a, slots, float(self._embedding_scale))
        lora_expand(residual, low, b, modules, slots)

    def scorer(self, row: int) -> Decoder:
        """The model whose head takes any tokens of this row."""
        self._scored.fill_(self._row_slots.item(row))
        return self.models.scoring

    def close(self) -> None:
        self._reader.shutdown(wait=False, cancel_futures=True)

    def _fill(self, slot: int, adapter: int, count: int) -> None:
        held, first = self._held[slot]
        if (first := first if held == adapter else 0) >= self._layout.size:
            return
        piece, packed = slice(first, first + count), self._packed[adapter].result()
        self._head_slots[slot] = slot if packed.has_head else -1
        self._held[slot] = adapter, first  # in case of a Ctrl-C
        self._copying.add(slot)
        if self._copies:  # a step that is under way may still read the slot
            self._copies.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._copies) if self._copies else nullcontext():
            self._bank[slot, piece].copy_(packed.row[piece], non_blocking=True)
        self._held[slot] = adapter, piece.stop

    def _pack(self, path: str) -> _Packed:
        adapter, setup = open_adapter(path, self._download_dir), self._setup
        with setup.on_device():
            pinned = setup.device.type == "cuda"
            row = torch.zeros(self._layout.size, dtype=setup.dtype, pin_memory=pinned)
        digest = self._layout.pack(adapter, row)
        return _Packed(row, digest, bool(self._layout.matrices(row[None], self._head)[1].any()))


def adapter_keys(keys: list[GraphKey]) -> list[GraphKey]:
    """Steps that only decode keep a graph without adapters too. A prompt hardly notices them."""
    plain = [key for key in keys if not key.prompts]
    return sorted(plain + [key._replace(adapters=True) for key in keys])


def _map_linears(whole: Any, change: Callable[[Any], Any]) -> Any:
    """`whole`, with each linear layer changed but the routers, which fused kernels read."""
    if isinstance(whole, Linear):
        return change(whole)
    if type(whole) is tuple:
        return tuple(_map_linears(part, change) for part in whole)
    if is_dataclass(whole) and not isinstance(whole, type):
        names = [field.name for field in fields(whole) if field.name not in ("router", "spec")]
        parts = {name: _map_linears(getattr(whole, name), change) for name in names}
        if any(part is not getattr(whole, name) for name, part in parts.items()):
            return replace(whole, **parts)
    return whole
