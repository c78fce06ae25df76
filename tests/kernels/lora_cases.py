"""Arguments for the adapters' kernels: four slots in one bank, of which a tile may have any."""

import torch

from tokenjet.kernels import lora

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def _slots(tokens):
    """Mixed, then a run of one slot, then a run of none."""
    slots = torch.randint(-1, 4, (tokens,), dtype=torch.int32)
    slots[tokens // 3 :], slots[max(tokens * 2 // 3, 1) :] = 2, -1
    return slots


def _in_bank(rows, columns, dtype):
    bank = torch.randn(4, 64 + rows * columns).to(dtype)
    return bank[:, 64:].unflatten(1, (rows, columns))


def _shrink(tokens, inputs, width, dtype):
    args = torch.randn(tokens, inputs).to(dtype), _in_bank(width, inputs, dtype), _slots(tokens)
    return lora.lora_shrink, lora.lora_shrink_triton, *args


def _lookup(tokens, width, dtype):
    ids, rows = torch.randint(-1, 9, (tokens,)).int(), torch.randint(5, (tokens,)).int()
    ids[::3], ids[1] = -1, 1 << 30
    last_tokens = torch.randint(9, (5, 3)).int()[:, 1]
    args = ids, rows, last_tokens, _in_bank(width, 9, dtype), _slots(tokens), 1.7
    return lora.lora_lookup, lora.lora_lookup_triton, *args


def _expand(tokens, rank, sizes, gated, dtype, owners=None):
    owners = torch.tensor(owners or range(len(sizes)))
    modules = owners.repeat_interleave(torch.tensor(sizes)).int()
    low = torch.randn(tokens, (int(owners.max()) + 1) * rank).to(dtype) / 4
    y, b = torch.randn(tokens, sum(sizes)).to(dtype), _in_bank(sum(sizes), rank, dtype)
    ops = lora.lora_expand, lora.lora_expand_triton
    if gated:
        ops = lora.lora_swiglu, lora.lora_swiglu_triton
    return *ops, y, low, b, modules, _slots(tokens)


LORA = {
    "lora-shrink-one": lambda: _shrink(1, 4096, 16, BF16),
    "lora-shrink-few": lambda: _shrink(4, 16400, 16, F16),
    "lora-shrink-float32": lambda: _shrink(40, 200, 96, F32),
    "lora-shrink-mixed": lambda: _shrink(70, 1040, 16, BF16),
    "lora-shrink-long": lambda: _shrink(400, 328, 48, F16),
    "lora-lookup": lambda: _lookup(20, 48, BF16),
    "lora-expand-one": lambda: _expand(1, 16, (256, 64, 64), False, BF16),
    "lora-expand-few": lambda: _expand(9, 48, (150, 6, 4), False, F32),
    "lora-expand-float32": lambda: _expand(40, 64, (150, 6, 4, 4), False, F32),
    "lora-expand-mixed": lambda: _expand(70, 16, (128, 32, 32), False, BF16, (0, 1, 0)),
    "lora-expand-long": lambda: _expand(400, 48, (80,), False, F16),
    "lora-swiglu": lambda: _expand(13, 16, (200, 200), True, BF16),
    "lora-swiglu-long": lambda: _expand(400, 32, (48, 48), True, BF16),
    "lora-swiglu-uneven": lambda: _expand(70, 16, (40, 88, 128), True, BF16),
}
