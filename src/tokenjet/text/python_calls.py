"""Reading tool calls that are written as Python: [f(a=1), g()], or f.call(a=1)."""

import ast
from collections.abc import Collection

from tokenjet.text.literals import to_json
from tokenjet.text.stream import AnswerWriter, Cursor, Reading, without_stand_ins


def read_python_calls(
    cursor: Cursor, answer: AnswerWriter, names: Collection[str]
) -> Reading[bool]:
    """Read calls of `names` that end the text. If it is anything else, read nothing and say so."""
    seen = [(yield from cursor.skip()), (yield from cursor.accept_any("["))]
    starts = [name + end for name in names for end in ("(", ".call(")]
    if start := (yield from cursor.accept_any(starts)):
        seen.append(start)
        yield from cursor.until((), seen.append)
    if not (start and (calls := _parse(without_stand_ins("".join(seen)).strip(), names))):
        cursor.unread("".join(seen))
        return False
    for name, arguments in calls:
        answer.begin_call(name)
        answer.arguments(arguments)
        answer.end_call()
    return True


def _parse(text: str, names: Collection[str]) -> list[tuple[str, str]]:
    """Each call's name and its arguments as JSON. Nothing is run: values must be literals."""
    calls = []
    try:
        tree = ast.parse(text, mode="eval").body
        for node in tree.elts if isinstance(tree, ast.List) else [tree]:
            if not isinstance(node, ast.Call) or node.args:
                return []
            name = ast.unparse(node.func).removesuffix(".call")
            arguments = {word.arg: ast.literal_eval(word.value) for word in node.keywords}
            if name not in names or None in arguments:
                return []
            calls.append((name, to_json(arguments)))
    except (SyntaxError, ValueError, TypeError, OverflowError, RecursionError, MemoryError):
        return []
    return calls
