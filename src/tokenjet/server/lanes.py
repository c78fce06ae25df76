"""Threads for the work that would hold the event loop up, kept apart by how long it may take."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")

SMALL_BODY_BYTES = 1 << 16
_HUGE_BODY_BYTES = 1 << 20


class Lane:
    def __init__(self, name: str, threads: int) -> None:
        self.threads = ThreadPoolExecutor(threads, f"tokenjet-{name}")

    async def __call__(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self.threads, function, *args)


class Lanes:
    """Huge prompts wait only for each other, and the memory of tokenizing is spent on one."""

    def __init__(self) -> None:
        self.quick, self.slow, self.huge = Lane("quick", 4), Lane("slow", 4), Lane("huge", 1)
        self.logprobs = Lane("logprobs", 2)

    def choose(self, body_bytes: int, has_grammar: bool = False) -> Lane:
        if body_bytes > _HUGE_BODY_BYTES:
            return self.huge
        return self.slow if has_grammar or body_bytes > SMALL_BODY_BYTES else self.quick

    def close(self) -> None:
        for lane in (self.quick, self.slow, self.huge, self.logprobs):
            lane.threads.shutdown(wait=False, cancel_futures=True)
