"""Measures what scopes cost the host in each layer, and what skipping scalars saves.

    python benchmarks/windows.py [--device cuda]

Each figure is the best of several runs, since other work on the machine can only add to it.
"""

import argparse
import dataclasses
import time
from collections.abc import Callable

import torch

from tokenjet.parallel import WindowPool, collect_tensors

LAYERS = 32
SHAPE, DTYPE = (8, 4096), torch.bfloat16


@dataclasses.dataclass
class Metadata:
    """A batch as engines often pass it to every layer: a few tensors, and lists by request."""

    positions: torch.Tensor
    tables: torch.Tensor
    request_ids: list[int]
    prompt_lengths: list[int]
    cached_lengths: list[int]
    new_lengths: list[int]


def plain_walk(value: object, found: list[torch.Tensor]) -> list[torch.Tensor]:
    """Asks of every value, scalars too, whether it is a tensor, a container or a dataclass."""
    if isinstance(value, torch.Tensor):
        found.append(value)
    elif isinstance(value, (list, tuple)):
        for item in value:
            plain_walk(item, found)
    elif isinstance(value, dict):
        for item in value.values():
            plain_walk(item, found)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            plain_walk(getattr(value, field.name), found)
    return found


def best_us(run: Callable[[], object], calls: int) -> float:
    times = []
    for _ in range(50):
        start = time.perf_counter()
        for _ in range(calls):
            run()
        times.append(time.perf_counter() - start)
    return min(times) / calls * 1e6


def time_layers(device: str) -> tuple[float, float]:
    """For one layer: its scope alone, and all its scopes and leases as the engine makes them."""
    pool = WindowPool(device)
    pool.grow(2, 1 << 16)
    held = pool.lease(SHAPE, DTYPE)

    def scopes_only() -> None:
        delta = held
        for _ in range(LAYERS):
            with pool.scope(delta) as scope:
                delta = scope.escape(delta)

    def whole() -> None:
        delta = pool.lease(SHAPE, DTYPE)
        for _ in range(LAYERS):
            with pool.scope(delta) as scope:
                for _ in range(2):  # each all-reduce ends the lease of the GEMM ahead of it
                    with pool.scope(delta):
                        pass
                    delta = pool.lease(SHAPE, DTYPE)
                scope.escape(delta)
        with pool.scope(delta):
            pass

    return best_us(scopes_only, 10) / LAYERS, best_us(whole, 10) / LAYERS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    with torch.inference_mode():
        scope_us, whole_us = time_layers(parser.parse_args().device)
    print(f"A layer's scope, with one lease adopted and one escaping: {scope_us:.2f} µs")
    print(f"With its two leases, and the scopes of its two all-reduces: {whole_us:.2f} µs")

    lists = (list(range(1000, 2024)) for _ in range(4))
    metadata = Metadata(torch.zeros(1024), torch.zeros(1024, 8), *lists)
    assert collect_tensors(metadata) == plain_walk(metadata, [])
    quick_us = best_us(lambda: collect_tensors(metadata), 5)
    plain_us = best_us(lambda: plain_walk(metadata, []), 1)
    print(f"collect_tensors on metadata with 4,096 integers: {quick_us:.0f} µs")
    print(f"A walk without the shortcut: {plain_us:.0f} µs, or {plain_us / quick_us:.1f}× as long")


if __name__ == "__main__":
    main()
