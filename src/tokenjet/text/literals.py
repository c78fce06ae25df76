"""The values of a call that is not written in JSON, as JSON. Nothing is run."""

import ast
import json
from contextlib import suppress

_WORDS = {"true": True, "false": False, "null": None}
_ERRORS = ValueError, SyntaxError, TypeError, KeyError, OverflowError, RecursionError, MemoryError


class _Words(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(_WORDS[node.id.lower()])


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def from_json(text: str) -> str | None:
    """`text` itself, if it is JSON. Its numbers may be beyond Python's, but not NaN."""
    with suppress(*_ERRORS):
        json.loads(text, parse_float=str, parse_int=str, parse_constant=int)
        return text
    return None


def from_literal(text: str) -> str | None:
    """A value in JSON, in Python or in a mix of them. None for any other text."""
    if from_json(text):
        return text
    with suppress(*_ERRORS):
        return to_json(json.loads(text, strict=False))  # with line breaks in its strings
    with suppress(*_ERRORS):
        tree = _Words().visit(ast.parse(text, mode="eval")).body
        if text[0] == "(" or not isinstance(tree, ast.Tuple):  # 1,000 is no list
            return to_json(ast.literal_eval(tree))
    return None
