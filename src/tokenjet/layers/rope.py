"""The table of rotary angles, for each way of stretching a model's context."""

import math

import torch
from torch import Tensor

from tokenjet.core.spec import RopeSpec


def _kept_share(rope: RopeSpec, frequencies: Tensor) -> Tensor:
    """Per frequency, from 1 (left as trained) to 0 (slowed down by the whole factor)."""
    size = 2 * len(frequencies)
    if rope.kind == "llama3":
        turns = rope.original_max_len * frequencies / (2 * math.pi)
        spread = max(rope.high_freq_factor - rope.low_freq_factor, 1e-6)
        return ((turns - rope.low_freq_factor) / spread).clamp(0, 1)
    if rope.kind == "yarn":
        low, high = (
            size / 2 * math.log(rope.original_max_len / (turns * 2 * math.pi), rope.theta)
            for turns in (rope.beta_fast, rope.beta_slow)
        )
        if rope.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, size - 1)
        return 1 - ((torch.arange(size // 2) - low) / (high - low or 0.001)).clamp(0, 1)
    return torch.full_like(frequencies, rope.kind == "default")


def _frequencies(rope: RopeSpec, head_size: int, is_long: bool) -> Tensor:
    size = head_size if rope.kind == "proportional" else int(head_size * rope.share)
    frequencies = 1.0 / rope.theta ** (torch.arange(0, size, 2) / size)
    if rope.kind == "proportional":
        frequencies[int(rope.share * size // 2) :] = 0
    if rope.kind == "longrope":
        return frequencies / torch.tensor(rope.long_factors if is_long else rope.short_factors)
    kept = _kept_share(rope, frequencies)
    return frequencies * kept + frequencies / rope.factor * (1 - kept)


def rope_table(rope: RopeSpec, head_size: int, length: int, device: torch.device) -> Tensor:
    """float32 `[length, the dimensions that turn]`: each position's cosines, then its sines.

    Where `longrope` needs both of its forms, the rows for a short sequence follow these.
    """
    is_long = length > rope.original_max_len
    frequencies = _frequencies(rope, head_size, is_long)
    angles = torch.arange(length, device=device)[:, None] * frequencies.float().to(device)
    table = torch.cat((angles.cos(), angles.sin()), dim=1).mul_(rope.attention_factor)
    if rope.kind == "longrope" and is_long:
        return torch.cat((table, rope_table(rope, head_size, rope.original_max_len, device)))
    return table


def query_scales(rope: RopeSpec, length: int, device: torch.device) -> Tensor | None:
    """What multiplies the queries at each position, if anything does."""
    if not rope.query_beta:
        return None
    laps = torch.arange(length, device=device) // rope.original_max_len
    return 1 + rope.query_beta * laps.float().log1p()
