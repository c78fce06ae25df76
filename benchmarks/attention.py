"""Times prefill and decode attention on a GPU, over a paged cache whose blocks are shuffled.

    python benchmarks/attention.py

Both are set beside FlashAttention-3 if vLLM is installed, which multiplies in FP8 when the cache is
FP8. Decode is given with and without reading a shared prefix once. The peer reads it for each row.
"""

import importlib.util
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from tokenjet.kernels.attention.decode import decode_attention
from tokenjet.kernels.attention.prefill import list_tiles, prefill_attention, tile_tokens
from tokenjet.kernels.attention.splits import Splitter, list_pieces
from tokenjet.kernels.launch import cdiv, compiling

BLOCK, FP8 = 16, torch.float8_e4m3fn
Run = Callable[[], object]


@dataclass(frozen=True)
class Load:
    """Equal sequences that each add `count` tokens to reach `length`."""

    sequences: int
    count: int
    length: int
    heads: tuple[int, int, int] = (32, 8, 128)  # of queries, of keys, and their size
    fp8: bool = False
    shared: int = 0


SIZES = (1, 512, 512), (16, 512, 512), (2, 4096, 4096), (1, 900, 8000), (1, 8192, 30000)
PREFILLS = [
    *(Load(*sizes, fp8=fp8) for fp8 in (False, True) for sizes in SIZES),
    *(Load(1, 8192, 16384, heads) for heads in ((64, 8, 64), (16, 8, 128), (16, 4, 256))),
]
DECODES = [Load(n, 1, 8000, fp8=fp8, shared=4000) for fp8 in (False, True) for n in (16, 64)]


def ints(values: object) -> torch.Tensor:
    return torch.from_numpy(np.array(values, np.int32)).cuda()


class Inputs:
    def __init__(self, load: Load) -> None:
        self.load, (heads, kv_heads, size) = load, load.heads
        blocks = load.sequences * cdiv(load.length, BLOCK)
        noise = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
        self.qkv = noise(load.sequences * load.count, (heads + 2 * kv_heads) * size)
        self.out = noise(len(self.qkv), heads * size)
        self.cache = noise(blocks, kv_heads, 2, BLOCK, size).to(FP8 if load.fp8 else torch.bfloat16)
        self.tables = torch.randperm(blocks, device="cuda").int().view(load.sequences, -1)
        self.tables[1:, : load.shared // BLOCK] = self.tables[0, : load.shared // BLOCK]
        self.terms = self.out, None, None, 0, size**-0.5, 1.0, 1.0

    def prefill(self) -> Run:
        load, (heads, kv_heads, size) = self.load, self.load.heads
        rows, counts = np.arange(load.sequences), np.full(load.sequences, load.count)
        tokens = tile_tokens(self.qkv, heads // kv_heads, size)
        tiles = ints(list_tiles(rows * load.count, counts, load.length - counts, rows, tokens))
        return partial(prefill_attention, self.qkv, self.cache, self.tables, tiles, *self.terms)

    def decode(self, shared: int) -> Run:
        count, splitter = self.load.sequences, Splitter(self.cache)
        lengths = np.full(count, self.load.length)
        counts = splitter.count_pieces(lengths - shared, count)
        pieces, merges = np.zeros((splitter.most_pieces(count), 4)), np.zeros((count, 4))
        list_pieces(counts, np.full(count, shared > 0), pieces, merges)
        lists = ints(pieces), ints(merges), ints([shared, 0]) if shared else None
        if not merges.any():
            lists = None, None, None
        paging = self.qkv, self.cache, self.tables, ints(range(count)), ints(lengths)
        return partial(decode_attention, *paging, *lists, *self.terms)

    def flash_attention(self) -> Run:
        from vllm.vllm_flash_attn import flash_attn_varlen_func

        load, (heads, kv_heads, size) = self.load, self.load.heads
        q = self.qkv[:, : heads * size].unflatten(1, (heads, size)).to(self.cache.dtype)
        k, v = self.cache.permute(2, 0, 3, 1, 4).contiguous()
        ones = torch.ones(load.sequences, kv_heads, device="cuda") if load.fp8 else None
        return partial(
            flash_attn_varlen_func, q, k, v, max_seqlen_q=load.count, max_seqlen_k=load.length,
            cu_seqlens_q=ints(np.arange(load.sequences + 1) * load.count), causal=True,
            seqused_k=ints([load.length] * load.sequences), block_table=self.tables, fa_version=3,
            q_descale=ones, k_descale=ones, v_descale=ones,
        )  # fmt: skip


def time_us(run: Run, repeats: int = 4) -> float:
    """The median of five replays of a graph."""
    run()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(repeats):
            run()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return 1e3 * statistics.median(map(torch.cuda.Event.elapsed_time, events, events[1:])) / repeats


def teraflops(load: Load, run: Run) -> str:
    seen = load.sequences * load.count * (load.length - (load.count - 1) / 2)
    return f"{4 * seen * load.heads[0] * load.heads[2] / time_us(run) / 1e6:.0f} TFLOP/s"


def main() -> None:
    prefills, decodes = list(map(Inputs, PREFILLS)), list(map(Inputs, DECODES))
    with compiling():
        for inputs in prefills:
            inputs.prefill()()
    vllm = importlib.util.find_spec("vllm") is not None
    for inputs in prefills:
        print(inputs.load, teraflops(inputs.load, inputs.prefill()))
        if vllm:
            print("  FlashAttention-3:", teraflops(inputs.load, inputs.flash_attention()))
    for inputs in decodes:
        once, apart = (time_us(inputs.decode(shared)) for shared in (inputs.load.shared, 0))
        print(inputs.load, f"{once:.0f} µs; with the prefix read for each: {apart:.0f} µs")
        if vllm:
            print(f"  FlashAttention-3: {time_us(inputs.flash_attention()):.0f} µs")


if __name__ == "__main__":
    main()
