"""Ragged calls of every kernel. Tests run, compile and validate the same ones."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import numpy as np
import torch

from tests.kernels import delta_cases, draft_cases, latent_cases
from tests.kernels.lora_cases import LORA
from tests.kernels.packed_cases import PACKED
from tokenjet.kernels import (
    drafts,
    gates,
    geglu,
    heads,
    host_copy,
    ngram,
    prepare,
    quantize,
    rescale,
    rms_norm,
    rope_cache,
    sandwich,
    swiglu,
)
from tokenjet.kernels.attention import decode, invariant, prefill, splits, verify, widen
from tokenjet.kernels.delta import state
from tokenjet.kernels.delta import verify as recurrent
from tokenjet.kernels.delta.decode import delta_decode, delta_decode_triton
from tokenjet.kernels.delta.prefill import delta_prefill, delta_prefill_triton
from tokenjet.kernels.gemm import linear, scaled_mm, tactics
from tokenjet.kernels.gemm.kernels import OneRow, Tiled, run_streamed
from tokenjet.kernels.latent import attention as latent
from tokenjet.kernels.latent import project
from tokenjet.kernels.latent.cache import cache_latents, cache_latents_triton
from tokenjet.kernels.moe import beside, experts, fused, mxfp4, route
from tokenjet.kernels.moe.gemv import Strip
from tokenjet.kernels.moe.grouped_gemm import Tile
from tokenjet.kernels.moe.streamed import StreamedTile
from tokenjet.kernels.moe.tactics import Dequantizing, Gemv, Grouped, Mxfp4Gemv
from tokenjet.kernels.quantize import FP8, emit
from tokenjet.kernels.sampling import adjust, cutoff, gumbel
from tokenjet.ops.invariance import invariance

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
# The error allowed in norm: a few roundings to the result's type.
TOLERANCE = {F32: 1e-5, F16: 1.5e-3, BF16: 1e-2, FP8: 3e-2}


@dataclass(frozen=True)
class Call:
    reference: Callable
    kernel: Callable
    args: tuple
    op: object = None
    tolerance: float = 0.0  # if the inputs' type limits it more than the result's does

    @classmethod
    def of(cls, op, kernel, *args, tolerance=0.0):
        return cls(op.reference, kernel, args, op, tolerance)

    @property
    def uses_fp8(self):
        scaled = self.op in (
            quantize.quantize,
            rms_norm.rms_norm,
            swiglu.swiglu,
            gates.sigmoid_gate,
        )
        scaled |= self.op in (geglu.geglu, sandwich.sandwich_norm, cache_latents)
        scaled |= self.op is project.project_heads
        return (scaled and self.args[-1] is not None) or any(
            getattr(arg, "dtype", None) == FP8 for arg in self.args
        )


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def scale_of(kind, rows, width):
    if kind in (None, "static"):
        return None if kind is None else torch.tensor(0.01)
    return torch.zeros(1 if kind == "token" else math.ceil(width / 128), rows).t()


def row_op(name, kind, dtype, width):
    x, scale = torch.randn(3, width, dtype=dtype), scale_of(kind, 3, width)
    if name == "quantize":
        return Call.of(quantize.quantize, quantize.quantize_triton, x, scale)
    if name == "swiglu":
        return Call.of(swiglu.swiglu, swiglu.swiglu_triton, torch.cat((x, x.flip(0)), 1), scale)
    shape = {"add_norm": (3, width), "add_parts": (3, 3, width)}.get(name)
    delta = shape and torch.randn(shape, dtype=dtype)
    gain = torch.randn(width, dtype=dtype)
    return Call.of(rms_norm.rms_norm, rms_norm.rms_norm_triton, x, delta, gain, 1e-5, scale)


def sandwich_call(kind, normed):
    x, delta = torch.randn(2, 3, 576, dtype=BF16)
    own, factor = (torch.randn(576), None) if normed else (None, torch.tensor([0.7], dtype=BF16))
    args = x.clone(), delta * 9, own, factor, torch.randn(576), 1e-6, scale_of(kind, 3, 576)
    return Call.of(sandwich.sandwich_norm, sandwich.sandwich_norm_triton, *args)


def geglu_call(kind):
    gate, up = (3 * torch.randn(3, 2 * 2200, dtype=BF16)).chunk(2, 1)
    return Call.of(geglu.geglu, geglu.geglu_triton, gate, up, scale_of(kind, 3, 2200))


def soft_cap_call():
    return Call.of(rescale.soft_cap, rescale.soft_cap_triton, torch.randn(3, 2100) * 40, 30.0)


def add_normed_call():
    args = torch.randn(3, 200, dtype=BF16), torch.randn(3, 2, 200, dtype=BF16) * 9
    return Call.of(beside.add_normed, beside.add_normed_triton, *args, *torch.randn(2, 200), 1e-6)


def fp8_operands(x, w, scales):
    """`x` and `w` in FP8, and their scales, which differ from row to row and block to block."""
    (M, K), N = x.shape, len(w)
    shapes = {
        "tensor": ((), ()),
        "row": ((M, 1), (1, N)),
        "block": ((M, math.ceil(K / 128)), (math.ceil(K / 128), math.ceil(N / 128))),
        "row-block": ((M, math.ceil(K / 128)), (math.ceil(K / 128), N)),
    }[scales]
    return x.to(FP8), w.to(FP8), *(torch.rand(shape) * 0.5 + 0.25 for shape in shapes)


def gemm_args(M, N, K, dtype=BF16, scales=None, gated=False, out=None, strict=False):
    x, w = torch.randn(M, K), torch.randn(N, K) * 4 / math.sqrt(K)
    operands = fp8_operands(x, w, scales) if scales else (x.to(dtype), w.to(dtype), None, None)
    return *operands, torch.randn(N, dtype=dtype), scale_of(out, M, N // 2), gated, dtype, strict


def gemm_call(tactic, *sizes, **options):
    tolerance = 1e-3 if options.get("scales") else 0.0  # FP8 tensor cores add in about 14 bits
    return Call(tactics.reference, tactic, gemm_args(*sizes, **options), tolerance=tolerance)


def w8a16_args(M, N, K, scales, dtype=BF16, gated=False):
    _, w, _, w_scale, *rest = gemm_args(M, N, K, dtype, scales, gated)
    return torch.randn(M, K, dtype=dtype), w, None, w_scale, *rest


def w8a16_call(tactic, *sizes, **options):
    return Call(tactics.reference, tactic, w8a16_args(*sizes, **options))


def paged(lengths, kv_heads, size, block_size, dtype):
    """A cache of NaN but for these sequences' tokens, and their shuffled rows and blocks."""
    width = math.ceil(max(lengths) / block_size)
    tables = torch.randperm(len(lengths) * width).view(-1, width).int()
    cache = torch.full((tables.numel(), kv_heads, 2, block_size, size), math.nan)
    rows = torch.randperm(len(lengths)).int()
    for row, length in zip(rows, lengths, strict=True):
        at = torch.arange(length)
        cache[tables[row, at // block_size], :, :, at % block_size] = torch.randn(
            length, kv_heads, 2, size
        )
    return cache.to(dtype), tables, rows


def attention_call(
    counts,
    lengths,
    heads,
    size,
    dtype=BF16,
    *,
    block=16,
    window=0,
    sinks=False,
    fp8=False,
    pieces=(),
    sharers=(),
    tile_rows=32,
):
    (q_heads, kv_heads), offsets = heads, [0, *itertools.accumulate(counts)]
    cache, tables, rows = paged(lengths, kv_heads, size, block, FP8 if fp8 else dtype)
    qkv = torch.randn(offsets[-1] + 3, q_heads + 2 * kv_heads, size, dtype=dtype)
    qkv[offsets[-1] :] = math.nan  # padding
    for row, length, first, end in zip(rows, lengths, offsets, offsets[1:], strict=False):
        at = torch.arange(max(length - (end - first), 0), length)
        if length:
            cached = cache.to(dtype)[tables[row, at // block], :, :, at % block]
            qkv[first:end, q_heads:] = cached.transpose(1, 2).flatten(1, 2)
    out = torch.zeros(len(qkv), q_heads * size).to(FP8 if fp8 else dtype)
    logits = torch.randn(q_heads, dtype=dtype) * 2 if sinks else None
    paging = qkv.flatten(1), cache, tables
    terms = out, logits, torch.tensor(0.005) if fp8 else None, window, 1.1 * size**-0.5, 0.7, 1.3
    if max(counts) == 1:
        lists = [None] * 3
        if pieces:
            shares = np.isin(range(len(counts)), sharers)
            lists = [np.ones((n, 4), np.int32) for n in (sum(pieces) + 2, len(counts))]
            splits.list_pieces(np.array(pieces), shares[: len(pieces)], *lists)
            lists = [*map(ints, lists), ints([6 * block, rows[0]]) if sharers else None]
            tables[rows[list(sharers)], :6] = tables[rows[0], :6].clone()
        args = *paging, rows, ints(lengths), *lists, *terms
        return Call.of(decode.decode_attention, decode.decode_attention_triton, *args)
    chunks = np.array((offsets[:-1], counts, np.subtract(lengths, counts), rows.tolist()))
    # Every card takes tiles of 32 rows, and Hopper's own kernel up to 128.
    tiles = prefill.list_tiles(*chunks, tile_rows // (q_heads // kv_heads))
    args = *paging, ints([*tiles.tolist(), [0] * 4]), *terms
    return Call.of(prefill.prefill_attention, prefill.prefill_attention_triton, *args)


def widened_call(fewest_keys):
    """The longest of its sequences has 641 keys, and tiles on both sides of another's."""
    call = attention_call([1, 70, 2, 150], [90, 600, 9, 641], (4, 2), 80, fp8=True, tile_rows=128)
    limits = mock.patch.multiple(widen, FEWEST_TOKENS=0, FEWEST_KEYS=fewest_keys)
    return replace(call, kernel=limits(call.kernel))


def mixed_call(*sizes, **options):
    """The third of `_DECODES` becomes a prompt's tile, and the others run beside it."""
    args = attention_call(*_DECODES, *sizes, **options).args
    tiles = ints([[2, 1, args[4][2], args[3][2]]])
    args[4][2] = 0

    def run(attend_tiles, attend_decodes, tiles, *args):
        attend_tiles(*args[:3], tiles, *args[-7:])
        attend_decodes(*args, True)

    references = prefill.prefill_attention.reference, decode.decode_attention.reference
    kernels = prefill.prefill_attention_triton, decode.decode_attention_triton
    return Call(partial(run, *references), partial(run, *kernels), (tiles, *args))


def verify_call(counts, lengths, heads, size, dtype=BF16, fp8=False, pieces=(), window=0):
    paging = paged(lengths, heads[1], size, 16, FP8 if fp8 else dtype)
    rest = max(counts), heads[0], dtype, pieces, window, window > 0
    args = draft_cases.verify_args(paging, counts, lengths, *rest)
    return Call.of(verify.verify_attention, verify.verify_attention_triton, *args)


def streams_call(call, *sizes, **options):
    """The arguments of another attention op, for the one that serves them all."""
    args = call(*sizes, **options).args
    lists = ints([]), None, 1, args[3]
    if call is verify_call:
        lists = args[3].flatten(), args[4].flatten(), args[3].shape[1], None
    ops = invariant.invariant_attention, invariant.invariant_attention_triton
    return Call.of(*ops, *args[:3], *lists, *args[-7:])


def invariant_call(build, *args):
    call = build(*args)
    return replace(call, kernel=invariance()(call.kernel))


def draft_call(module, name, build, *args):
    return Call.of(getattr(module, name), getattr(module, f"{name}_triton"), *build(*args))


def rope_call(heads, size, dtype, norm, cache_dtype=None, turned=None, extras=()):
    qkv = torch.randn(5, (heads[0] + 2 * heads[1]) * size, dtype=dtype)
    cache = torch.zeros(4, heads[1], 2, 8, size).to(cache_dtype or dtype)
    cache = torch.randn(cache.shape).to(cache.dtype) if extras else cache
    norms = [torch.randn(size, dtype=dtype) if norm else None for _ in "qk"]
    places = ints([3, 9, 0, 0, 1]), ints([11, 0, 24, -1, 7])
    args = qkv, cache, *places, torch.randn(10, turned or size), *norms, 1e-6, 0.5, 0.002
    args += (torch.rand(10) + 1, *extras) if extras else ()
    tolerance = TOLERANCE[cache.dtype]
    return Call.of(rope_cache.rope_cache, rope_cache.rope_cache_triton, *args, tolerance=tolerance)


def prepare_call(lists=False):
    state = torch.randint(40, (6, 20), dtype=torch.int32)
    steps = ints([-1, 7, 3, 4, -2 if lists else 5, -1, -1]), ints([4, 0, 2, 5]), ints([9, 1, 14, 0])
    rest = state[:, 0], state[:, 8:].unflatten(1, (2, 6)), torch.randn(40, 72, dtype=BF16), 4
    offsets = ints([0, 1, 2, 5, 5])
    rest += (torch.full((3, 8), 99, dtype=torch.int32)[:, :7],) * lists
    return Call.of(prepare.prepare_inputs, prepare.prepare_inputs_triton, *steps, offsets, *rest)


def host_copy_call():
    target, source = torch.zeros(700, dtype=torch.int32), torch.randperm(700).int()
    return Call(host_copy.host_copy, host_copy.host_copy_triton, (target, source))


def write_call():
    pairs = torch.stack((torch.randperm(3000), torch.arange(3000)), 1).int()
    state = torch.zeros(30, 100, dtype=torch.int32)
    sequences = ints([7, 0, 9, 3]), ints([2, 0, 1, 3]), ints([-1, 5, 0, 0]), ints([0, 1, 2, 6, 6])
    args = state, pairs, ints([2600]), *sequences
    return Call.of(prepare.update_state, prepare.update_state_triton, *args)


def sample_call(vocab, dtype, in_graph, mapped=False):
    state = torch.randint(-(2**31), 2**31, (6, 8), dtype=torch.int32)
    settings = state[:, 1:5].view(F32)
    settings[:, 0] = torch.tensor([0, 0.7, 1, 2, 1e-6, 1])
    settings[:, 3] = torch.tensor([0.5, 0.05, 1e-9, 1, 0.9, 0.2])
    logits, cutoffs = torch.randn(7, vocab, dtype=dtype), torch.tensor([1.5, *[-math.inf] * 6])
    places = ints([5, 0, 3, 1, 4, 2, -1]), ints([1, 7, 900, 4, 4, 2, 2]), ints([9] * 7)
    deferred = state[:, 7].copy_(ints([0, 0, 1, 0, 0, 0])) if in_graph else None
    seen = None if in_graph else torch.randint(32003, (6, vocab), dtype=torch.int16)
    rest = settings, state[:, 5:7], deferred, torch.zeros_like(state)[:, 0], seen
    rest += (torch.randperm(3 * vocab)[:vocab].int(),) * mapped
    return Call.of(
        gumbel.sample_tokens, gumbel.sample_tokens_triton, logits, cutoffs, *places, *rest
    )


def adjust_call(vocab, dtype):
    """The results are the logits that may be sampled, and which are banned and masked."""
    logits, biases, seen = torch.randn(5, vocab, dtype=BF16), None, None
    places = ints([[1, 0, 600], [0, 0, 0], [-1, 0, 600], [0, 600, 600], [-1, 5, 6]])
    masks = torch.randint(-(2**31), 2**31, (2, -(-vocab // 32)), dtype=torch.int32)
    penalties = torch.tensor([[1.3, 0.2, -0.4, 0], [1, 0, 0, 0], [0.8, 0, 0, 0], [1, 0, 1, 0]])
    if dtype == F32:
        tokens, until = torch.randperm(vocab)[:600].sort().values, torch.randint(20, (600,))
        biases = torch.stack((tokens, torch.randn(600).view(torch.int32), until), 1).int()
        seen = torch.randint(6, (4, vocab), dtype=torch.int16)
    args = logits, torch.zeros(5, vocab, dtype=dtype), ints([2, -1, 0, 1, 3]), ints([9, 0, 4, 7, 7])

    def split(run, logits, out, *rest):
        run(logits, out, *rest)
        kinds = (out < -1e20).int() + out.isinf()
        out.masked_fill_(kinds > 0, 0)
        return kinds

    op, args = adjust.adjust_logits, (*args, places, masks, biases, penalties[:, :3], seen)
    return Call(partial(split, op.reference), partial(split, adjust.adjust_logits_triton), args, op)


def cutoff_call(vocab, dtype, with_top_p=True):
    """Any cutoff between the same two logits is right, so the results are the tokens kept."""
    settings = torch.tensor(
        [
            [1, 0, 0, 1],
            [0, 0.1, 5, 0.5],
            [1, 0, 1, 1],
            [0.8, 0, 50, 0.9],
            [1.5, 0, 0, 0.3],
            [0.7, 0.05, 0, 1],
            [1, 0.01, 200, 0.8],
            [1, 0, 0, 1e-9],
            [1, 0, 7, 1],
            [1, 0, 5000, 0.7],
            [2, 0, 0, 0.9],
        ]
    )
    logits = (torch.randn(len(settings), vocab) * 2).to(dtype)
    logits[0, 3:] = logits[4, ::2] = -math.inf
    args = (
        logits,
        torch.arange(len(settings), dtype=torch.int32).flip(0),
        settings,
        None,
        with_top_p,
    )

    def kept(find, logits, *rest):
        return (logits.float() >= find(logits, *rest)[:, None]) & logits.isfinite()

    reference, kernel = cutoff.find_cutoffs.reference, cutoff.find_cutoffs_triton
    return Call(partial(kept, reference), partial(kept, kernel), args, cutoff.find_cutoffs)


def route_call(count, chosen, normalize, dtype=BF16, gains=False, shared=""):
    logits, slots = torch.randn(7, count).round(decimals=1).to(dtype), ints([0, 3, 1, 8, 9, -1, -1])
    gains = torch.randn(count, dtype=dtype) if gains else None
    rule = route.Rule(chosen, normalize, gains=gains, shared=shared)
    return Call.of(route.route, route.route_triton, logits, slots, *rule)


def expert_weights(form, count, rows, columns, dtype, bias=False):
    if form == "mxfp4":
        blocks = torch.randint(256, (count, rows, columns // 32, 16), dtype=torch.uint8)
        exponents = torch.randint(118, 123, (count, rows, columns // 32), dtype=torch.uint8)
        packed = map(torch.stack, zip(*map(mxfp4.pack, blocks, exponents), strict=True))
        return *packed, torch.randn(count, rows, dtype=dtype)
    if form == "block":
        scales = (torch.rand(count, rows // 128, columns // 128) + 0.5) / math.sqrt(columns) / 64
        return (torch.randn(count, rows, columns) * 64).to(FP8), scales, None, None
    weight = torch.randn(count * rows, columns) / math.sqrt(columns)
    scale = None if form == "plain" else scale_of(form, count * rows, columns)
    weight = emit(weight, scale, dtype).view(count, rows, columns)
    scales = None if scale is None else scale.contiguous().view(count, rows, -1)
    return weight, scales, None, torch.randn(count, rows, dtype=dtype) / 4 if bias else None


def exact_in_fp8(rows, width):
    """Values that quantize without rounding, so that no tie can go either way."""
    values = (torch.randn(rows, width) * 128).clamp(-448, 448).to(FP8).float()
    values[:, ::128] = 448
    sizes = torch.randint(1, 4, (rows, math.ceil(width / 128))) / 256
    return values * sizes.repeat_interleave(128, 1)[:, :width]


def experts_args(
    form,
    tokens,
    width=160,
    inner=96,
    count=6,
    chosen=2,
    dtype=BF16,
    skew=3.0,
    fp8_inputs=False,
    clamped=False,
):
    """With skew, the first expert gets nearly every token and the last gets none."""
    logits = torch.randn(tokens, count) + skew * torch.linspace(1, -1, count) ** 5 * 3
    slots = torch.arange(tokens, dtype=torch.int32).flip(0) - int(tokens > 2)
    ids, weights = route.route.reference(logits, slots, chosen, True)
    up = expert_weights(form, count, 2 * inner, width, dtype, clamped)
    down = expert_weights(form, count, width, inner, dtype, clamped)
    limit = 1.5 if clamped or form == "mxfp4" else 0.0
    x = exact_in_fp8(tokens, width) if fp8_inputs else torch.randn(tokens, width)
    return x.to(dtype), ids, weights, *up, *down, limit, fp8_inputs


def experts_call(tactic, *sizes, **options):
    args = experts_args(*sizes, **options)
    return Call.of(experts.experts, tactic, *args, tolerance=TOLERANCE[FP8] * args[-1])


def mixture_call(
    slots,
    width,
    inner,
    choices=12,
    count=3,
    normalize=True,
    bias=True,
    form="mxfp4",
    fp8_inputs=False,
    tactic=None,
    sigmoid=False,
    shared="",
    beside=False,
):
    """The router's bias or its rows' sizes keep the logits apart, so no rounding reorders them.

    Experts `beside` an MLP are as Gemma's.
    """
    x, delta = (torch.randn(2, len(slots or [0]), width) + 1).to(BF16)
    logits = choices + route.GATE_LOGITS * (shared == "gated")
    apart = torch.randperm(logits)[:, None] * 0.5
    router = ((torch.randn(logits, width) + apart * (not bias)) / width).to(BF16)
    routing = router, apart[:, 0].to(BF16) if bias else None, slots and ints(slots)
    rule = route.Rule(count, normalize, shared=shared)
    if sigmoid:
        rule = rule._replace(bias=torch.randperm(choices) * 2.0, scale=1.8)
    up = expert_weights(form, choices + bool(shared), 2 * inner, width, BF16)
    down = expert_weights(form, choices + bool(shared), width, inner, BF16)
    gain = router_gain = (torch.rand(width) + 0.5).to(BF16)
    if beside:
        delta, router_gain = None, torch.rand(width) * 4
        rule = rule._replace(gains=torch.randn(choices, dtype=BF16))
    rest = *up, *down, experts.GELU if beside else 1.5, fp8_inputs
    args = x, delta, gain, router_gain, 1e-5, *routing, *rule, *rest
    kernel = partial(fused.run_fused_moe, tactic) if tactic else fused.fused_moe_triton
    return Call.of(fused.fused_moe, kernel, *args, tolerance=TOLERANCE[FP8] * fp8_inputs)


def cache_latents_call(width, rank, rope, dtype, fp8=False, normed=True, kind=None):
    args = latent_cases.cache_args(width, rank, rope, dtype, fp8, normed, scale_of(kind, 3, width))
    return Call.of(cache_latents, cache_latents_triton, *args)


def project_call(*shape, transposed=False, kind=None):
    args = latent_cases.project_args(*shape, transposed, scale_of(kind, 0, 0))
    return Call.of(project.project_heads, project.project_heads_triton, *args)


def latent_call(*sizes, fp8=False, prompts=False, split=True, columns=1):
    if prompts:
        args = latent_cases.prefill_args(*sizes, fp8)
        return Call.of(latent.latent_prefill, latent.latent_prefill_triton, *args)
    args = latent_cases.decode_args(split, columns, *sizes, fp8)
    return Call.of(latent.latent_decode, latent.latent_decode_triton, *args)


def sigmoid_route_call(*settings, shared=""):
    args = latent_cases.route_args(*settings)
    return Call.of(route.route, route.route_triton, *args, None, shared)


def add_call():
    rows = (torch.randn(3, 200, dtype=BF16) for _ in range(3))
    return Call.of(gates.add_gated, gates.add_gated_triton, *rows, None)


def delta_call(prompts, heads, size, dtype):
    """The state is float32, but the tiles' products that update it are in `dtype`."""
    if prompts:
        args = delta_cases.prefill_args(heads, size, dtype)
        return Call.of(delta_prefill, delta_prefill_triton, *args, tolerance=TOLERANCE[dtype])
    return Call.of(delta_decode, delta_decode_triton, *delta_cases.decode_args(heads, size, dtype))


def copy_call():
    pool, pairs = torch.randn(2, 5, 4100), ints([[3, 0], [3, 1], [2, 4]])
    return Call.of(state.copy_blocks, state.copy_blocks_triton, pool, pairs)


def gate_call(kind):
    x, gate = torch.randn(2, 3, 2100, dtype=BF16)
    return Call.of(gates.sigmoid_gate, gates.sigmoid_gate_triton, x, gate, scale_of(kind, 3, 2100))


def add_gated_call():
    rows, gate = torch.randn(3, 3, 200, dtype=BF16), torch.randn(1, 200, dtype=BF16) / 14
    return Call.of(gates.add_gated, gates.add_gated_triton, *rows, gate)


def packed_call(op, kernel, make_args):
    return Call.of(op, kernel, *make_args())


def op_calls():
    """The ops that only choose a tactic, and so have no kernel of their own."""
    x, w, _, _, bias, *_ = gemm_args(5, 48, 64)
    a, b, *scales, _, out_scale, _, _, _ = gemm_args(5, 48, 64, scales="row", out="token")
    out = torch.zeros(5, 48, dtype=BF16)
    return [
        (linear.linear, (x, w, bias, True)),
        (linear.linear_into, (out, x, w, bias)),
        (linear.fp8_linear, (a, b, *scales, bias, out_scale, True, BF16)),
        (linear.fp8_linear_into, (out, a, b, *scales, bias)),
        (linear.w8a16_linear, (x, b, scales[1], bias, True)),
        (linear.w8a16_linear_into, (out, x, b, scales[1], bias)),
        (scaled_mm.scaled_mm, (a, b.t(), *scales, bias)),
    ]


_ROW, _TILE, _SPLIT = OneRow(4, 256, 4), Tiled(16, 128, 128, 3), Tiled(32, 64, 128, 3, splits=2)
_TMA = Tiled(64, 128, 128, 3, tma=True)
_FEW = Dequantizing(1, 64, 192, 3, gluon=True)
_MANY = Dequantizing(32, 128, 64, 4, 4, 2, gluon=True)
_DRAFTED = [1, 6, 3, 0], [200, 131, 3, 0]
_DECODES = [1] * 5, [333, 130, 17, 1, 0]
_MIXED = [1, 1, 70, 2, 150], [90, 1, 70, 41, 283]
_CUT = dict(pieces=(4, 3, 2, 1))
_SHARED = dict(pieces=(35, 1, 1, 1), sharers=(0, 1))
_PADDED = [150] * 9 + [0] * 15  # two of its three tiles of queries have work
_SPREAD = dict(pieces=[1] * 9, sharers=(0, 3, 8))
_hopper_call = partial(attention_call, [1, 70, 2, 150], [90, 70, 641, 500], tile_rows=128)
_GEMV = Gemv(Strip(16, 4), Strip(8, 4))
_LOW = Grouped(Tile(16, 256, 3), Tile(16, 128, 3))
_STREAMED = Grouped(StreamedTile(16, 64, 2), StreamedTile(16, 32, 2, depth=2))
_NARROW = Grouped(Tile(32, 128, 3, tma=True), Tile(16, 128, 3, tma=True))
_HIGH = Grouped(Tile(64, 256, 3, 8, sizes=2), Tile(64, 128, 3))
_p = partial
_fp8_stream = partial(gemm_call, run_streamed)
_TWO_STAGES = Grouped(Tile(16, 128, 2), Tile(16, 128, 2))
_plain_mixture = _p(mixture_call, form="plain")
_fp8_experts = _p(experts_call, fp8_inputs=True)
_fp8_mixture = _p(mixture_call, form="block", fp8_inputs=True)
CASES = {
    **{name: lambda build=build: Call.of(*build()) for name, build in LORA.items()},
    **{name: _p(packed_call, *case) for name, case in PACKED.items()},
    "norm": _p(row_op, "norm", None, F32, 100),
    "add-norm": _p(row_op, "add_norm", None, BF16, 2880),
    "add-norm-static": _p(row_op, "add_norm", "static", BF16, 576),
    "add-norm-group": _p(row_op, "add_norm", "group", F16, 320),
    "add-parts-norm": _p(row_op, "add_parts", None, BF16, 2880),
    "add-parts-norm-token": _p(row_op, "add_parts", "token", BF16, 576),
    "swiglu": _p(row_op, "swiglu", None, BF16, 2200),
    "swiglu-token": _p(row_op, "swiglu", "token", BF16, 2200),
    "quantize-group": _p(row_op, "quantize", "group", F32, 2200),
    "row": _p(gemm_call, _ROW, 1, 50, 300),
    "gluon-stream-one": _p(gemm_call, run_streamed, 1, 50, 1088),
    "gluon-stream-gated": _p(gemm_call, run_streamed, 7, 150, 576, F16, gated=True),
    "gluon-stream-deep": _p(gemm_call, run_streamed, 40, 100, 1600),
    "gluon-stream-fp8": _p(_fp8_stream, 2, 150, 2048, scales="row", gated=True, out="static"),
    "gluon-stream-block": _p(_fp8_stream, 12, 256, 640, scales="block", gated=True, out="group"),
    "row-deep": _p(gemm_call, OneRow(4, 256, 4, depth=2), 1, 50, 300),
    "row-deep-short": _p(gemm_call, OneRow(4, 256, 4, depth=2), 1, 54, 100, gated=True),
    "row-block": _p(gemm_call, _ROW, 1, 320, 592, scales="block", gated=True, out="group"),
    "row-gated": _p(gemm_call, _ROW, 1, 54, 304, F16, gated=True),
    "row-fp8": _p(gemm_call, _ROW, 1, 54, 304, scales="row", gated=True, out="static"),
    "any-float32": _p(gemm_call, tactics.ANY_SHAPE, 37, 150, 100, F32),
    "tile-gated": _p(gemm_call, _TILE, 19, 176, 208, gated=True),
    "tile-split": _p(gemm_call, _SPLIT, 5, 80, 336),
    "tile-split-overlap": _p(gemm_call, _SPLIT, 75, 80, 336, scales="block"),
    "tile-fp8-strict": _p(gemm_call, _SPLIT, 5, 80, 336, F32, scales="tensor", strict=True),
    "tile-fp8-gated": _p(gemm_call, _TILE, 9, 288, 144, scales="row", gated=True, out="token"),
    "tile-fp8-block": _p(gemm_call, _TILE, 9, 320, 336, scales="block", gated=True, out="group"),
    "tile-fp8-row-block": _p(gemm_call, _SPLIT, 9, 80, 336, scales="row-block"),
    "tma-gated": _p(gemm_call, _TMA, 70, 176, 208, gated=True),
    "tma-fp8": _p(gemm_call, _TMA, 70, 160, 208, scales="tensor", gated=True, out="static"),
    "w8a16-row": _p(w8a16_call, _ROW, 1, 54, 304, "row", gated=True),
    "w8a16-tile": _p(w8a16_call, _SPLIT, 5, 80, 336, "tensor", F16),
    "w8a16-tma-block": _p(w8a16_call, _TMA, 70, 320, 336, "block", gated=True),
    "w8a16-widened": _p(w8a16_call, tactics.TACTICS[1].run, 9, 200, 336, "block"),
    "rope": _p(rope_call, (9, 3), 80, F32, False),
    "rope-norm": _p(rope_call, (16, 8), 128, BF16, True),
    "rope-fp8": _p(rope_call, (4, 2), 64, BF16, True, FP8),
    "rope-partial": _p(rope_call, (4, 2), 128, BF16, True, turned=96),
    "rope-value-norm": _p(rope_call, (8, 1), 512, BF16, True, extras=(True, False)),
    "rope-queries-only": _p(rope_call, (4, 2), 256, BF16, True, FP8, extras=(True, True)),
    "sandwich": _p(sandwich_call, None, True),
    "sandwich-scaled-token": _p(sandwich_call, "token", False),
    "geglu": _p(geglu_call, None),
    "geglu-group": _p(geglu_call, "group"),
    "soft-cap": soft_cap_call,
    "add-normed": add_normed_call,
    "decode-512": _p(attention_call, *_DECODES, (8, 1), 512, **_SHARED),
    "decode-256": _p(attention_call, *_DECODES, (4, 1), 256, **_SHARED),
    "decode-shared-padded": _p(attention_call, [1] * 24, _PADDED, (16, 2), 32, **_SPREAD),
    "decode-beside": _p(mixed_call, (4, 1), 128, fp8=True, **_SHARED),
    "decode-256-fp8": _p(attention_call, [1, 1], [70, 3], (2, 1), 256, fp8=True),
    "prefill-512": _p(attention_call, [9], [50], (8, 1), 512),
    "decode": _p(attention_call, *_DECODES, (8, 2), 128),
    "decode-split": _p(attention_call, *_DECODES, (7, 1), 80, F32, block=5, sinks=True, **_CUT),
    "decode-window": _p(attention_call, *_DECODES, (8, 1), 64, window=128, sinks=True, **_SHARED),
    "decode-fp8": _p(attention_call, *_DECODES, (4, 2), 128, fp8=True, **_CUT),
    "decode-fp8-shared": _p(
        attention_call, *_DECODES, (9, 1), 128, sinks=True, fp8=True, **_SHARED
    ),
    "decode-fp8-window": _p(attention_call, *_DECODES, (4, 1), 128, block=5, window=99, fp8=True),
    "verify-lone": _p(verify_call, [4], [641], (8, 2), 128, pieces=[6]),
    "verify-lone-wide": _p(verify_call, [4], [130], (8, 1), 128, pieces=[3]),
    "verify-window": _p(verify_call, *_DRAFTED, (7, 1), 80, F32, pieces=[1, 2, 1], window=70),
    "verify-fp8": _p(verify_call, *_DRAFTED, (8, 2), 128, fp8=True, pieces=[3, 2, 1]),
    "verify-whole": _p(verify_call, *_DRAFTED, (8, 1), 64, window=33),
    "place": _p(draft_call, drafts, "place_tokens", draft_cases.place_args, 2),
    "place-behind": _p(draft_call, drafts, "place_tokens", draft_cases.place_args, -1),
    "column": _p(draft_call, drafts, "take_column", draft_cases.column_args, 1),
    "shift": _p(draft_call, heads, "shift_features", draft_cases.shift_args, True),
    "shift-recall": _p(draft_call, heads, "shift_features", draft_cases.shift_args, False),
    "pairs": _p(draft_call, heads, "join_pairs", draft_cases.pair_args),
    "record": _p(draft_call, ngram, "record_tokens", draft_cases.record_args),
    "accept": _p(draft_call, drafts, "accept_drafts", draft_cases.accept_args, 30, False),
    "accept-forced": _p(draft_call, drafts, "accept_drafts", draft_cases.accept_args, 30, True),
    "ngram": _p(draft_call, ngram, "match_ngrams", draft_cases.ngram_args, 2, 7),
    "ngram-short": _p(draft_call, ngram, "match_ngrams", draft_cases.ngram_args, 1, 1),
    "decode-lone": _p(attention_call, [1], [700], (8, 2), 128, pieces=[6]),
    "decode-lone-fp8": _p(attention_call, [1], [200], (4, 1), 128, fp8=True),
    "decode-many": _p(attention_call, [1] * 33, [200, 129, *range(31, 0, -1)], (16, 8), 128),
    "decode-shared": _p(attention_call, *_DECODES, (3, 1), 64, sinks=True, fp8=True, **_SHARED),
    "prefill": _p(attention_call, *_MIXED, (4, 2), 32, window=40),
    "prefill-odd": _p(attention_call, *_MIXED, (3, 1), 80, F32, block=5, sinks=True),
    "prefill-fp8": _p(attention_call, *_MIXED, (4, 1), 32, fp8=True),
    "prefill-gluon": _p(_hopper_call, (6, 2), 128, block=5),
    "prefill-gluon-window": _p(_hopper_call, (8, 1), 64, F16, window=300, sinks=True),
    "prefill-gluon-short": _p(_hopper_call, (2, 1), 64, window=128, sinks=True),
    "prefill-gluon-fp8": _p(_hopper_call, (1, 1), 80, fp8=True),
    "prefill-gluon-widened": _p(widened_call, 641),
    "prefill-gluon-too-short-to-widen": _p(widened_call, 642),
    "prefill-gluon-wide": _p(_hopper_call, (2, 1), 256, window=70),
    "prefill-gluon-512": _p(attention_call, [1, 19], [90, 130], (8, 1), 512, tile_rows=64),
    "prefill-gluon-320-fp8": _p(attention_call, [40], [99], (2, 1), 320, fp8=True, tile_rows=64),
    "streams-prompts": _p(streams_call, attention_call, *_MIXED, (3, 1), 80, window=40, sinks=True),
    "streams-gluon": _p(streams_call, attention_call, [40, 2], [530, 9], (3, 1), 64, tile_rows=128),
    "streams-drafts": _p(streams_call, verify_call, [1, 3, 0], [300, 258, 0], (2, 1), 64, fp8=True),
    "latent-cache": _p(cache_latents_call, 768, 512, 64, BF16),
    "latent-cache-fp8": _p(cache_latents_call, 768, 512, 64, BF16, fp8=True, kind="group"),
    "latent-cache-float32": _p(cache_latents_call, 72, 24, 12, F32, normed=False),
    "latent-absorb": _p(project_call, 3, 192, 512, BF16),
    "latent-absorb-batch": _p(project_call, 64, 192, 128, BF16),
    "latent-expand": _p(project_call, 70, 512, 136, BF16, transposed=True),
    "latent-expand-fp8": _p(project_call, 17, 512, 40, BF16, transposed=True, kind="static"),
    "latent-decode": _p(latent_call, 20, 512, 64, BF16),
    "latent-decode-fp8": _p(latent_call, 20, 512, 64, BF16, fp8=True, split=False),
    "latent-decode-gluon-drafts": _p(latent_call, 20, 128, 64, F16, columns=4),
    "latent-decode-drafts": _p(latent_call, 6, 24, 12, F32, columns=3),
    "latent-prefill": _p(latent_call, 5, 512, 64, BF16, prompts=True),
    "latent-prefill-fp8": _p(latent_call, 20, 128, 64, BF16, prompts=True, fp8=True),
    "latent-prefill-float32": _p(latent_call, 3, 24, 12, F32, prompts=True),
    "sigmoid-route": _p(sigmoid_route_call, 256, 8, True, 8, 4, BF16),
    "sigmoid-route-ragged": _p(sigmoid_route_call, 30, 3, False, 3, 2, F32),
    "sigmoid-route-ungrouped": _p(sigmoid_route_call, 160, 8, True, 1, 1, BF16, shared="whole"),
    "add-ungated": add_call,
    "delta-decode": _p(delta_call, False, (1, 2), 128, BF16),
    "delta-decode-float32": _p(delta_call, False, (2, 6), 16, F32),
    "delta-decode-64": _p(delta_call, False, (2, 2), 64, F16),
    "delta-verify": _p(
        draft_call, recurrent, "delta_verify", delta_cases.verify_args, (1, 2), 128, BF16
    ),
    "delta-verify-float32": _p(
        draft_call, recurrent, "delta_verify", delta_cases.verify_args, (2, 6), 16, F32
    ),
    "delta-commit": _p(draft_call, recurrent, "delta_commit", delta_cases.commit_args, (1, 2), 128),
    "delta-commit-small": _p(
        draft_call, recurrent, "delta_commit", delta_cases.commit_args, (2, 2), 16
    ),
    "delta-prefill": _p(delta_call, True, (1, 2), 128, BF16),
    "delta-prefill-float32": _p(delta_call, True, (2, 2), 16, F32),
    "delta-serial": _p(invariant_call, delta_call, True, (1, 1), 16, F32),
    "copy-blocks": copy_call,
    "sigmoid-gate": _p(gate_call, None),
    "sigmoid-gate-fp8": _p(gate_call, "static"),
    "add-gated": add_gated_call,
    "prepare": prepare_call,
    "prepare-lists": _p(prepare_call, True),
    "write": write_call,
    "host-copy": host_copy_call,
    "adjust": _p(adjust_call, 9001, F32),
    "adjust-masks": _p(adjust_call, 9001, BF16),
    "sample": _p(sample_call, 9001, BF16, True),
    "sample-some-tokens": _p(sample_call, 9001, BF16, True, True),
    "sample-deferred": _p(sample_call, 9001, F32, False),
    "cutoff": _p(cutoff_call, 26000, BF16),
    "cutoff-before-top-p": _p(cutoff_call, 777, BF16, False),
    "cutoff-float32": _p(cutoff_call, 777, F32),
    "route": _p(route_call, 32, 4, True),
    "route-float16": _p(route_call, 160, 8, True, F16),
    "route-float32": _p(route_call, 128, 8, True, F32),
    "route-gated": _p(route_call, 40, 4, True, gains=True, shared="gated"),
    "route-all": _p(route_call, 6, 2, False),
    "experts-few": _p(experts_call, Dequantizing(1, 64, 128, 3), "mxfp4", 3),
    "experts-mxfp4": _p(experts_call, Dequantizing(32, 128, 64, 3, sizes=2), "mxfp4", 75),
    "experts-gluon-few": _p(experts_call, _FEW, "mxfp4", 2, 768, 384),
    "experts-gluon-row": _p(experts_call, Mxfp4Gemv(), "mxfp4", 3, 1120, 96),
    "mixture-gluon": _p(mixture_call, [4, -1], 160, 96, tactic=Mxfp4Gemv()),
    "mixture-gluon-all": _p(mixture_call, None, 96, 32, normalize=False, bias=False),
    "experts-gluon": _p(experts_call, _MANY, "mxfp4", 75, 320, 192),
    "experts-float32": _p(
        experts_call, experts.EXPERTS.tactics[0].run, "plain", 40, 72, 40, dtype=F32
    ),
    "experts-high-row": _p(_fp8_experts, _HIGH, "token", 70, 272, 144),
    "experts-fp8-any": _p(_fp8_experts, experts.FP8_EXPERTS.tactics[0].run, "token", 40, 72, 40),
    "experts-fp8": _p(experts_call, Dequantizing(16, 64, 256, 3), "group", 20, 272, 144),
    "experts-block": _p(experts_call, Dequantizing(16, 64, 128, 3), "block", 20, 256, 128),
    "experts-gemv": _p(experts_call, Gemv(Strip(1, 1), Strip(4, 2)), "plain", 3, 264, 24, 3),
    "experts-gemv-fp8": _p(_fp8_experts, _GEMV, "group", 3, 272, 144, clamped=True),
    "experts-gemv-row": _p(experts_call, _GEMV, "token", 3, 272, 144),
    "experts-low": _p(experts_call, _LOW, "plain", 7, 200, 136, chosen=3, clamped=True),
    "experts-low-fp8": _p(_fp8_experts, _LOW, "block", 16, 384, 256),
    "experts-low-grouped": _p(_fp8_experts, _LOW, "token", 20, 272, 144, clamped=True),
    "experts-tma-fp8": _p(_fp8_experts, _NARROW, "group", 40, 272, 144),
    "experts-two-stages": _p(experts_call, _TWO_STAGES, "plain", 7, 200, 136),
    "experts-two-stages-fp8": _p(_fp8_experts, _TWO_STAGES, "block", 20, 384, 256),
    "experts-high": _p(experts_call, _HIGH, "plain", 75, 200, 136, dtype=F16),
    "experts-high-fp8": _p(_fp8_experts, _HIGH, "block", 75, 384, 256),
    "experts-gluon-stream": _p(experts_call, _STREAMED, "plain", 7, 128, 64, clamped=True),
    "experts-gluon-stream-grouped": _p(_fp8_experts, _STREAMED, "token", 20, 128, 128, count=3),
    "mixture-gluon-stream": _p(_fp8_mixture, [4, 1, -1], 256, 128, tactic=_STREAMED),
    "mixture-gemv": _p(_fp8_mixture, [4, -1], 256, 128, tactic=_GEMV),
    "mixture-shared": _p(
        _plain_mixture, [4, -1], 96, 32, sigmoid=True, shared="whole", tactic=_GEMV
    ),
    "mixture-gated": _p(_plain_mixture, [*range(15), -1], 96, 32, 24, shared="gated", tactic=_LOW),
    "mixture-beside": _p(_plain_mixture, [4], 96, 32, beside=True, tactic=_GEMV),
    "mixture-low": _p(mixture_call, [4, 1, -1], 96, 32, form="plain", tactic=_LOW),
    "mixture-low-fp8": _p(_fp8_mixture, [4, 1, 0, -1, -1], 256, 128, tactic=_LOW),
}
