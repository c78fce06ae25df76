"""Running llguidance's compiler where its recursion cannot overflow the stack.

It recurses once for each rule or `$ref` in a chain, and an overflow would kill the process. So a
grammar's length is bounded, and it compiles on a stack that holds the deepest of that length.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tokenjet.core.errors import RequestError
from tokenjet.text.patterns import check_patterns

T = TypeVar("T")

MAX_GRAMMAR_CHARS = 2**19
# Only the pages that are reached take memory, but `ulimit` and strict overcommit count them all.
_STACK_BYTES_PER_CHAR = 2**11
_STACK_UNIT_BYTES = 2**25
_stack_size_lock = threading.Lock()


def on_deep_stack(compile_grammar: Callable[[str], T], grammar: str, param: str) -> T:
    if len(grammar) > MAX_GRAMMAR_CHARS:
        raise RequestError(
            f"{param} makes a grammar of {len(grammar):,} characters, and the limit is "
            f"{MAX_GRAMMAR_CHARS:,}. Shorten it.",
            param,
        )
    check_patterns(grammar, param)
    units = 1 + len(grammar) * _STACK_BYTES_PER_CHAR // _STACK_UNIT_BYTES
    with ThreadPoolExecutor(1, "tokenjet-llguidance") as thread:
        with _stack_size_lock:  # the size is a setting of the process, read as a thread starts
            usual = threading.stack_size(units * _STACK_UNIT_BYTES)
            try:
                result = thread.submit(compile_grammar, grammar)
            finally:
                threading.stack_size(usual)
        return result.result()
