"""Under invariance, a token has the same bits from every kernel and tactic that may run it."""

import math

import numpy as np
import pytest
import torch

from tests.kernels import cases, latent_cases, packed_cases
from tests.kernels.cases import BF16, F32, FP8, TOLERANCE, ints
from tests.kernels.checks import error, moved
from tokenjet.kernels import launch
from tokenjet.kernels.attention import invariant
from tokenjet.kernels.attention.prefill import list_tiles, tile_tokens
from tokenjet.kernels.gemm.linear import FP8_LINEAR, LINEAR, W8A16_LINEAR
from tokenjet.kernels.latent.project import project_heads
from tokenjet.kernels.moe.experts import EXPERTS, FP8_EXPERTS
from tokenjet.kernels.packed.experts import PACKED_EXPERTS
from tokenjet.kernels.packed.linear import PACKED_LINEAR
from tokenjet.ops.invariance import invariance

# Query heads, KV heads, size, the types of the queries and the cache, and the window.
HEADS = {
    "llama": (8, 2, 128, BF16, BF16, 0),
    "fp8": (7, 1, 128, BF16, FP8, 0),
    "window": (8, 1, 64, BF16, BF16, 300),
    "wide": (2, 1, 256, BF16, BF16, 0),
    "float32": (2, 1, 40, F32, F32, 0),
}


@pytest.mark.parametrize("name", HEADS)
def test_attention_is_the_same_in_any_chunk_decode_or_draft(name, device, monkeypatch):
    heads, kv_heads, size, dtype, cache_dtype, window = HEADS[name]
    length, count = 4500, 600  # past the last stream's first run
    if device.type == "cpu":
        if name not in ("window", "fp8"):
            pytest.skip("the interpreter is slow, and these cases take every path")
        monkeypatch.setattr(invariant, "_RUN", 64)
        monkeypatch.setattr(invariant, "_STREAMS", 2)
        length, count, window = 198, 12, window and 130
    start = length - count
    cache, tables, _ = cases.paged([length], kv_heads, size, 16, F32)
    if window:
        cache[tables[0, : (start + 1 - window) // 16]] = math.nan
    qkv = torch.randn(count, (heads + 2 * kv_heads) * size, dtype=dtype, device=device)
    paging = cache.to(device, cache_dtype), tables.to(device)
    sinks = torch.randn(heads, dtype=dtype, device=device) if window else None
    rows = ints([0] * count).to(device)

    def attend(lengths, columns, tiles, op=invariant.invariant_attention_triton):
        out = qkv.new_zeros((count, heads * size))
        op(qkv, *paging, rows, lengths, columns, tiles, out, sinks, None, window, 0.2, 0.7, 1.3)
        return out

    def chunks(step):
        firsts = np.arange(0, count, step)
        listed = firsts, (count - firsts).clip(max=step), start + firsts, 0 * firsts
        tiles = list_tiles(*listed, tile_tokens(qkv, heads // kv_heads, size))
        return None, 1, moved(torch.from_numpy(tiles).contiguous(), device)

    whole = attend(*chunks(count))
    expected = attend(*chunks(count), invariant.invariant_attention.reference)
    assert error(whole, expected) <= TOLERANCE[dtype]
    assert attend(*chunks(7)).equal(whole)
    for columns in (1, 6):
        assert attend(ints(range(start + 1, length + 1)).to(device), columns, None).equal(whole)


# Each is an op, and what makes its arguments for a number of tokens.
GEMMS = {
    "bf16": (LINEAR, lambda m: cases.gemm_args(m, 1200, 2064)),
    "bf16-gated": (LINEAR, lambda m: cases.gemm_args(m, 1200, 2064, gated=True)),
    "fp8": (FP8_LINEAR, lambda m: cases.gemm_args(m, 1200, 2064, scales="row")),
    "fp8-out": (FP8_LINEAR, lambda m: cases.gemm_args(m, 1200, 2064, BF16, "row", True, "static")),
    "fp8-block": (FP8_LINEAR, lambda m: cases.gemm_args(m, 1280, 2048, scales="block")),
    "w8a16": (W8A16_LINEAR, lambda m: cases.w8a16_args(m, 1200, 2064, "row")),
    "w8a16-gated": (W8A16_LINEAR, lambda m: cases.w8a16_args(m, 1200, 2064, "row", gated=True)),
    "int4": (PACKED_LINEAR, lambda m: packed_cases.linear_args(m, 640, 2048, True, kind="uint4")),
    "experts": (EXPERTS, lambda m: cases.experts_args("plain", m, 512, 256)),
    "experts-w8a16": (EXPERTS, lambda m: cases.experts_args("block", m, 512, 256)),
    "experts-mxfp4": (EXPERTS, lambda m: cases.experts_args("mxfp4", m, 960, 960)),
    "experts-fp8": (FP8_EXPERTS, lambda m: cases.experts_args("block", m, 512, 256, fp8_inputs=1)),
    "experts-int4": (PACKED_EXPERTS, packed_cases.experts_args),
}
TOKENS = 1, 13, 30, 60, 120, 250, 700


def calls_of(name, device):
    """The op, and its arguments for fewer and fewer of the same tokens."""
    tunable, make = GEMMS[name]
    args = [moved(arg, device) for arg in make(TOKENS[-1])]

    def cut(i, arg, count):
        by_token = i in tunable.dynamic and arg is not None and arg.dim()
        return arg[-count - 1 : -1].clone() if by_token else arg

    return tunable, [[cut(i, arg, n) for i, arg in enumerate(args)] for n in reversed(TOKENS)]


@pytest.mark.parametrize("card", [(80, 108, 166912), (89, 128, 101376), (90, 132, 232448)])
def test_an_untuned_call_gets_a_tactic_that_invariance_allows(monkeypatch, card):
    monkeypatch.setattr(launch, "_describe", lambda device: launch.Card(*card))
    for name in GEMMS:
        tunable, calls = calls_of(name, "cpu")
        monkeypatch.setattr(tunable, "_memo", {})
        for args in calls:
            tunable.choose(*args)  # which must not be remembered for the other mode
            with invariance():
                assert tunable.choose(*args).supports(*args), (name, len(args[0]))


def test_a_gated_weight_that_alone_is_fp8_keeps_to_wgmma(monkeypatch):
    """With under 64 rows of each half Triton takes mma.sync, and deals it the inputs in fours."""
    monkeypatch.setattr(launch, "_describe", lambda device: launch.Card(90, 132, 232448))
    tunable, calls = calls_of("w8a16-gated", "cpu")
    with invariance():
        assert min(tactic.run.rows for args in calls for tactic in tunable.candidates(*args)) == 128


@pytest.mark.gpu
@pytest.mark.parametrize("name", GEMMS)
def test_every_allowed_tactic_gives_the_same_bits(name):
    torch.manual_seed(0)
    tunable, calls = calls_of(name, "cuda")
    with invariance():
        runs = [(tactic, args) for args in calls for tactic in tunable.candidates(*args)]
        with launch.compiling():
            for tactic, args in runs:
                tactic.run(*args)
        first, *results = (tactic.run(*args).float() for tactic, args in runs)
    assert error(first, tunable.reference(*calls[0])) <= 5e-2
    pairs = zip(runs[1:], results, strict=True)
    assert [(t.name, len(y)) for (t, _), y in pairs if not y.equal(first[-len(y) :])] == []


@pytest.mark.gpu
@pytest.mark.parametrize(("inputs", "outputs"), [(192, 512), (512, 256)])
def test_heads_are_projected_alike_in_any_batch(inputs, outputs):
    args = latent_cases.project_args(70, inputs, outputs, BF16, inputs > outputs, None)
    x, weight, _ = (moved(arg, "cuda") for arg in args)
    whole = project_heads(x, weight, None)
    assert all(torch.equal(project_heads(x[:n], weight, None), whole[:n]) for n in (1, 17, 64))
