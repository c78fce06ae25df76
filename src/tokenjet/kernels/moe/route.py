"""Choose each token's experts from the router's logits."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tokenjet.kernels.launch import (
    cdiv,
    jit,
    launch,
    let_next_start,
    power_of_two,
    tl,
    wait_for_inputs,
)
from tokenjet.ops import custom_op

GATE_LOGITS = 8  # a shared expert's gate, padded so that the router's GEMM has aligned rows


class Rule(NamedTuple):
    """How a layer routes. Without a `bias`, the experts' scores are a softmax of their logits.

    With one they are sigmoids, as in DeepSeek-V3. An expert's merit is then its score plus its
    bias, a group's is that of its best two, and experts come from the best `open_groups`.
    """

    per_token: int
    normalize: bool  # the chosen scores sum to 1
    bias: Tensor | None = None
    groups: int = 1
    open_groups: int = 1
    scale: float = 1.0  # multiplies the weights
    gains: Tensor | None = None  # so does each expert's own
    # Every token also takes the expert after the last. Its weight is 1 if this is "whole", and
    # if it is "gated", the sigmoid of the first of GATE_LOGITS more logits.
    shared: str = ""

    @property
    def places(self) -> int:
        return self.per_token + bool(self.shared)

    def experts(self, logits: Tensor) -> int:
        return logits.shape[1] - GATE_LOGITS * (self.shared == "gated")

    def empty_choices(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        ids = logits.new_empty((logits.shape[0], self.places), dtype=torch.int32)
        return ids, torch.empty_like(ids, dtype=torch.float32)

    def terms(self, logits: Tensor) -> dict[str, Any]:
        """The arguments of a kernel that calls `choose_experts`."""
        experts = self.experts(logits)
        return dict(
            bias=self.bias, gains=self.gains, scale=self.scale, LOGITS=logits.shape[1],
            EXPERTS=experts, COUNT=self.per_token, NORMALIZE=self.normalize, GROUPS=self.groups,
            OPEN=self.open_groups, SHARED=self.shared, BE=power_of_two(experts),
            BC=power_of_two(self.places),
        )


def _best(values: Tensor, count: int) -> Tensor:
    return values.sort(dim=1, descending=True, stable=True).indices[:, :count]


def _by_sigmoid(logits: Tensor, bias: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    scores = logits.sigmoid()
    merits = (scores + bias).nan_to_num(0).clamp(-1e30, 1e30).unflatten(1, (rule.groups, -1))
    if rule.open_groups < rule.groups:
        closed = _best(merits.topk(2).values.sum(2), rule.groups)[:, rule.open_groups :, None]
        merits = merits.scatter(1, closed.expand(-1, -1, merits.shape[2]), -math.inf)
    weights = scores.gather(1, ids := _best(merits.flatten(1), rule.per_token))
    return ids, weights / (weights.sum(1, keepdim=True) + 1e-20) if rule.normalize else weights


def _by_softmax(logits: Tensor, rule: Rule) -> tuple[Tensor, Tensor]:
    best = logits.gather(1, ids := _best(logits, rule.per_token))
    return ids, best.softmax(1) if rule.normalize else logits.softmax(1).gather(1, ids)


@custom_op("tokenjet::route")
def route(
    logits: Tensor, slots: Tensor | None, count: int, normalize: bool, bias: Tensor | None = None,
    groups: int = 1, open_groups: int = 1, scale: float = 1.0, gains: Tensor | None = None,
    shared: str = "",
) -> tuple[Tensor, Tensor]:
    """The int32 ids and float32 weights, `[tokens, places]`, that a `Rule` gives, best first.

    A token whose slot is negative is padding: its ids are -1, so it joins no expert's group.
    """
    rule = Rule(count, normalize, bias, groups, open_groups, scale, gains, shared)
    experts, logits = rule.experts(logits), logits.float()
    own = logits[:, :experts]
    ids, weights = _by_softmax(own, rule) if bias is None else _by_sigmoid(own, bias, rule)
    weights = weights * scale if gains is None else weights * scale * gains[ids]
    if shared:
        whole = own.new_ones(len(own), 1)
        last = logits[:, experts, None].sigmoid() if shared == "gated" else whole
        ids = torch.cat((ids, ids.new_full(last.shape, experts)), 1)
        weights = torch.cat((weights, last), 1)
    if slots is not None:
        padding = slots[: len(logits), None] < 0
        ids, weights = ids.masked_fill(padding, -1), weights.masked_fill(padding, 0)
    return ids.int().contiguous(), weights.contiguous()


@route.register_fake
def _(logits: Tensor, slots: Tensor | None, *rule: Any) -> tuple[Tensor, Tensor]:
    return Rule(*rule).empty_choices(logits)


@jit()
def _sortable(x: tl.tensor) -> tl.tensor:
    """Integers that sort as `x` does, NaN first: a warp finds the largest in one instruction."""
    keys = tl.where(x != x, 0x7FC00000, x.to(tl.int32, bitcast=True) & 0x7FFFFFFF)
    return tl.where(x < 0, -keys, keys)


@jit()
def _first_best(keys: tl.tensor, index: tl.tensor) -> tl.tensor:
    best = tl.max(keys, 1, keep_dims=True)
    return tl.min(tl.where(keys == best, index, 1 << 30), 1, keep_dims=True)


@jit()
def _softmax_choice(
    x: tl.tensor, expert: tl.tensor, place: tl.tensor, COUNT: tl.constexpr, NORMALIZE: tl.constexpr,
    BE: tl.constexpr, SHIFT: tl.constexpr,
) -> tl.tensor:
    # The expert goes in the low bits, to break ties. A 16-bit logit leaves 13 of them free.
    tl.static_assert(BE <= 1 << 13)
    keys = (_sortable(x).to(tl.int64 if SHIFT else tl.int32) << SHIFT) + (BE - 1 - expert)
    best = tl.zeros((x.shape[0], place.shape[1]), keys.dtype)
    for turn in tl.static_range(COUNT):
        found = tl.max(keys, 1, keep_dims=True)
        best = tl.where(place == turn, found, best)
        keys = tl.where(keys == found, -(1 << 31 + SHIFT), keys)

    bits = ((best & -BE) >> SHIFT).to(tl.int32)
    chosen = tl.abs(bits).to(tl.float32, bitcast=True) * tl.where(bits < 0, -1.0, 1.0)
    chosen = tl.where(place < COUNT, chosen, float("-inf"))
    largest = tl.max(chosen, 1, keep_dims=True)
    odds = tl.exp(chosen - largest)
    odds /= tl.sum(odds if NORMALIZE else tl.exp(x - largest), 1, keep_dims=True)
    return (BE - 1 - (best & BE - 1)).to(tl.int32), odds


@jit()
def _close_groups(
    merits: tl.tensor, expert: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr,
    OPEN: tl.constexpr,
) -> tl.tensor:
    group, pairs = expert // SIZE, tl.full(merits.shape, float("-inf"), tl.float32)
    for each in tl.static_range(GROUPS):
        own = tl.where(group == each, merits, float("-inf"))
        rest = tl.where(expert == _first_best(own, expert), float("-inf"), own)
        both = tl.max(own, 1, keep_dims=True) + tl.max(rest, 1, keep_dims=True)
        pairs = tl.where(group == each, both, pairs)
    for _ in tl.static_range(OPEN):
        pairs = tl.where(group == _first_best(_sortable(pairs), group), float("-inf"), pairs)
    return tl.where(pairs == float("-inf"), merits, float("-inf"))


@jit()
def _sigmoid_choice(
    x: tl.tensor, biases: tl.tensor, expert: tl.tensor, place: tl.tensor, EXPERTS: tl.constexpr,
    COUNT: tl.constexpr, NORMALIZE: tl.constexpr, GROUPS: tl.constexpr, OPEN: tl.constexpr,
) -> tl.tensor:
    scores = tl.sigmoid(x)
    merits = scores + biases
    # Every expert has a finite merit, so the ids are distinct and in range whatever the input.
    merits = tl.clamp(tl.where(merits == merits, merits, 0.0), -1e30, 1e30)
    merits = tl.where(expert < EXPERTS, merits, float("-inf"))
    if OPEN < GROUPS:
        merits = _close_groups(merits, expert, EXPERTS // GROUPS, GROUPS, OPEN)
    keys, bits = _sortable(merits), scores.to(tl.int32, bitcast=True)
    chosen = tl.zeros((x.shape[0], place.shape[1]), tl.int32)
    found_bits = tl.zeros_like(chosen)
    for turn in tl.static_range(COUNT):
        found = _first_best(keys, expert)
        score = tl.sum(tl.where(expert == found, bits, 0), 1, keep_dims=True)
        chosen = tl.where(place == turn, found, chosen)
        found_bits = tl.where(place == turn, score, found_bits)
        keys = tl.where(expert == found, -(1 << 31), keys)
    odds = found_bits.to(tl.float32, bitcast=True)
    if NORMALIZE:
        odds /= tl.sum(odds, 1, keep_dims=True) + 1e-20
    return chosen, odds


@jit()
def choose_experts(
    logits: tl.tensor, ids: tl.tensor, weights: tl.tensor, token: tl.tensor, inside: tl.tensor,
    live: tl.tensor, bias: tl.tensor, gains: tl.tensor, scale: tl.tensor, LOGITS: tl.constexpr,
    EXPERTS: tl.constexpr, COUNT: tl.constexpr, NORMALIZE: tl.constexpr, GROUPS: tl.constexpr,
    OPEN: tl.constexpr, SHARED: tl.constexpr, BE: tl.constexpr, BC: tl.constexpr,
) -> None:
    """Route a column of tokens, one a warp. Those `inside` but not `live` are padding."""
    expert, place = tl.arange(0, BE)[None, :], tl.arange(0, BC)[None, :]
    logits += token * LOGITS
    x = tl.load(logits + expert, inside & (expert < EXPERTS), 0.0).to(tl.float32)
    x, last = tl.where(expert < EXPERTS, x, float("-inf")), 1.0
    if SHARED == "gated":
        last = tl.sigmoid(tl.load(logits + EXPERTS, inside, 0.0).to(tl.float32))
    if bias is None:
        SHIFT: tl.constexpr = 0 if logits.dtype.element_ty.primitive_bitwidth == 16 else 32
        chosen, odds = _softmax_choice(x, expert, place, COUNT, NORMALIZE, BE, SHIFT)
    else:
        biases = tl.load(bias + expert, expert < EXPERTS, 0.0)
        chosen, odds = _sigmoid_choice(
            x, biases, expert, place, EXPERTS, COUNT, NORMALIZE, GROUPS, OPEN
        )
    odds *= scale
    if gains is not None:
        odds *= tl.load(gains + chosen, place < COUNT, 0.0).to(tl.float32)
    PLACES: tl.constexpr = COUNT if SHARED == "" else COUNT + 1
    if PLACES > COUNT:
        chosen, odds = tl.where(place < COUNT, chosen, EXPERTS), tl.where(place < COUNT, odds, last)
    at, kept = token * PLACES + place, (place < PLACES) & inside
    tl.store(ids + at, tl.where(live, chosen, -1), kept)
    tl.store(weights + at, tl.where(live, odds, 0.0), kept)


@jit("tokens")
def _route(
    logits: tl.tensor, slots: tl.tensor, ids: tl.tensor, weights: tl.tensor, tokens: int,
    bias: tl.tensor, gains: tl.tensor, scale: float, LOGITS: tl.constexpr, EXPERTS: tl.constexpr,
    COUNT: tl.constexpr, NORMALIZE: tl.constexpr, GROUPS: tl.constexpr, OPEN: tl.constexpr,
    SHARED: tl.constexpr, BE: tl.constexpr, BC: tl.constexpr, PDL: tl.constexpr,
) -> None:
    # The experts cannot start without this. Launched now, onto an empty GPU, they spread evenly.
    wait_for_inputs(PDL)
    let_next_start(PDL)
    token = tl.program_id(0) * 4 + tl.arange(0, 4)[:, None]
    inside = token < tokens
    live = inside if slots is None else tl.load(slots + token, inside, -1) >= 0
    choose_experts(
        logits, ids, weights, token, inside, live, bias, gains, scale, LOGITS, EXPERTS, COUNT,
        NORMALIZE, GROUPS, OPEN, SHARED, BE, BC,
    )


@route.register_kernel("cuda")
def route_triton(logits: Tensor, slots: Tensor | None, *terms: Any) -> tuple[Tensor, Tensor]:
    rule, tokens = Rule(*terms), len(logits)
    ids, weights = rule.empty_choices(logits)
    launch(_route, (cdiv(tokens, 4),), logits, slots, ids, weights, tokens, **rule.terms(logits))
    return ids, weights
