"""Load a Gated DeltaNet layer. A rank takes some key heads, with the value heads that use them."""

import torch
from torch import Tensor

from tokenjet.checkpoint.loader import Loader
from tokenjet.checkpoint.weights import check_split, load_linear
from tokenjet.core.spec import DeltaNetSpec
from tokenjet.layers.delta import DeltaNet
from tokenjet.quant.stored import Projection, Share, scaled

_ALIGNED = 16  # rows that keep the start of each token's projection aligned


def load_delta_net(loader: Loader, index: int, layer: str, spec: DeltaNetSpec) -> DeltaNet:
    name, size, hidden = f"{layer}.{spec.name}", spec.head_size, loader.spec.hidden_size
    own = loader.shard.heads(spec.key_heads) or Share(0, spec.key_heads)
    group = spec.heads // spec.key_heads
    heads = loader.shard.heads(spec.heads)
    widths = size, size, group * size  # of Q, K and V, for a key head

    def parts(stored: str, *rows: int) -> list[Projection]:
        shares = _by_key_head(own, rows) if spec.interleaved else _in_turn(own, rows, spec)
        total = spec.key_heads * sum(rows)
        if shares == [Share(0, total)]:
            return [Projection(f"{name}.{stored}", total, hidden)]
        return [Projection(f"{name}.{stored}", total, hidden, share) for share in shares]

    if spec.interleaved:
        qkvz, gates = parts("in_proj_qkvz", *widths, widths[2]), parts("in_proj_ba", group, group)
    else:
        qkvz = parts("in_proj_qkv", *widths) + parts("in_proj_z", widths[2])
        gates = parts("in_proj_b", group) + parts("in_proj_a", group)
    # The gates are never quantized, so one GEMM gives all only if nothing is.
    plain = not (loader.to_fp8 or loader.spec.quantization)
    fused = plain and 2 * own.size * group % _ALIGNED == 0

    stored = loader.find_plain(f"{name}.conv1d.weight", spec.key_heads * sum(widths), 1, spec.taps)
    conv, shares = loader.empty(own.size * sum(widths), 1, spec.taps), _in_turn(own, widths, spec)
    for share, rows in zip(shares, conv.split([share.size for share in shares]), strict=True):
        loader.copy(stored.cut(0, share), rows)

    def by_head(stored: str) -> Tensor:
        values = torch.empty(own.size * group, dtype=torch.float32, device=loader.device)
        loader.copy(loader.find_plain(f"{name}.{stored}", spec.heads).cut(0, heads), values)
        return values

    out = Projection(f"{name}.out_proj", hidden, spec.heads * size, inputs=scaled(heads, size))
    check_split(loader, out, spec.rank_counts)
    return DeltaNet(
        index=index,
        key_heads=own.size,
        heads=own.size * group,
        head_size=size,
        qkvz=load_linear(loader, *qkvz, *gates * fused),
        gates=None if fused else load_linear(loader, *gates, plain=True),
        conv=conv[:, 0],
        log_rate=by_head("A_log"),
        rate_bias=by_head("dt_bias"),
        gain=loader.tensor(f"{name}.norm.weight", size),
        norm_eps=spec.norm_eps,
        out=load_linear(loader, out),
    )


def _in_turn(own: Share, rows: tuple[int, ...], spec: DeltaNetSpec) -> list[Share]:
    """Where `own` key heads lie in parts of `rows` a key head, stored one after another."""
    if own.size == spec.key_heads:
        return [Share(0, own.size * sum(rows))]
    return [
        Share(spec.key_heads * sum(rows[:part]) + own.start * count, own.size * count)
        for part, count in enumerate(rows)
    ]


def _by_key_head(own: Share, rows: tuple[int, ...]) -> list[Share]:
    """The same, where each key head has its rows of all parts together."""
    return [
        Share(head * sum(rows) + sum(rows[:part]), count)
        for part, count in enumerate(rows)
        for head in range(own.start, own.start + own.size)
    ]
