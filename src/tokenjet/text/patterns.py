"""Refusing a pattern with so many optional parts that llguidance would fill the memory.

It takes the square of a run of parts that may each be empty, before it looks at its own limits:
20,000 take 4 s and 800 MB. Terminals that double each other make such a run in a few lines.
"""

import re
from collections import Counter, defaultdict
from graphlib import CycleError, TopologicalSorter

from tokenjet.core.errors import RequestError

MOST_PARTS = 4096

_TOKEN = re.compile(
    r"""(?P<comment>(?:\#|//).*)
    | (?P<string>"(?:\\.|[^"\\])*+"?)
    | (?P<regex>/(?:\\.|[^/\\])*+/?)
    | (?P<defined>[\w-]++)(?=\s*+(?:\.[-+\d]++)?\s*+:)
    | (?P<lexeme>%ignore|[\w-]++(?=\[(?:"(?:\\.|[^"\\])*+"|[^\[\]"])*+\]\s*+:))
    | (?P<json>%json)
    | (?P<name>[\w-]++)
    | (?P<mark>[?*({\[])""",
    re.VERBOSE,
)


def _count_parts(pattern: str) -> int:
    """Whatever can be empty has one of these, which JSON may spell as an escape."""
    return sum(map(pattern.count, ("?", "*", "(", "{", "\\u00")))


def check_patterns(grammar: str, param: str) -> None:
    """A pattern of this Lark text is a regex, a string in a JSON schema, or a whole terminal."""
    parts, uses = Counter[str](), defaultdict[str, Counter[str]](Counter)
    terminal, in_json, most = "", False, 0
    for token in _TOKEN.finditer(grammar):
        kind, text = token.lastgroup, token.group()
        if kind in ("defined", "lexeme"):
            terminal, in_json = text if kind == "lexeme" or text.isupper() else "", False
        elif kind == "json":
            terminal, in_json = "", True
        elif kind == "regex" or (kind == "string" and in_json):
            most = max(most, count := _count_parts(text))
            parts[terminal] += count
        elif kind == "mark":
            parts[terminal] += 1
        elif kind == "name" and terminal and text.isupper():
            uses[terminal][text] += 1
    parts.pop("", None)  # a rule's parts are the parser's work, which has a limit
    try:
        for name in TopologicalSorter(uses).static_order():
            inner = sum(times * (1 + parts[used]) for used, times in uses[name].items())
            parts[name] = min(parts[name] + inner, MOST_PARTS + 1)
    except CycleError:  # also of nested grammars' names, so it cannot be left to llguidance
        raise RequestError(
            f"{param} has a terminal that uses itself. Make it a rule.", param
        ) from None
    if max(most, *parts.values(), 0) > MOST_PARTS:
        raise RequestError(
            f"{param} has a pattern or a terminal with over {MOST_PARTS:,} groups and optional "
            "parts. Use a repetition such as {0,100}, or split it into rules.",
            param,
        )
