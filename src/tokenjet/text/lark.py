"""Constraints written in llguidance's Lark dialect, as expressions that can be joined."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tokenjet.core.errors import RequestError
from tokenjet.core.params import StructuredOutputsParams
from tokenjet.text.deep_stack import on_deep_stack
from tokenjet.text.schema_formats import with_known_formats
from tokenjet.text.tokenizer import check_unicode

ANY_TEXT = "/(?s:.*)/"
# One space, or one line break and an indent. With no bound, a model can pad until max_tokens.
_WHITESPACE = r" |\n[ \t]{0,24}"
_PARAM = "structured_outputs"
_LONGEST_REASON = 400
_MOST_GBNF_RULES = 1024  # converting takes their number squared
# llguidance's own test takes the square of a run of blank lines, and holds the GIL meanwhile.
_LARK = re.compile(r"^[ \t]*(%llguidance\b|start\s*:)", re.MULTILINE)
_LISTING = re.compile(r"\d+ \||\^+$")
_POSITION = re.compile(r"^((at )?(\d+\(\d+\)|EOF): )+")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def text_without(*parts: str) -> str:
    """A terminal for any text that has none of `parts` in it."""
    return f"{ANY_TEXT} & ~({ANY_TEXT} ({' | '.join(map(literal, parts))}) {ANY_TEXT})"


def at_most(tokens: int | None) -> str:
    """After the name of a rule that is one terminal, this cuts it off at so many tokens."""
    return "" if tokens is None else f"[max_tokens={tokens}]"


def json_value(schema: Any, param: str = _PARAM, *, lenient: bool = False) -> str:
    """JSON that fits `schema`. If `lenient`, keywords that cannot be enforced are ignored."""
    options = {"whitespace_pattern": _WHITESPACE, "lenient": lenient, "coerce_one_of": lenient}
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        schema = {} if schema is True else with_known_formats(schema)
        text = json.dumps({**schema, "x-guidance": options}, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The schema in {param} is not a JSON object: {error}.", param) from None
    return f"%json {text}"


def constraint(structured: StructuredOutputsParams) -> str:
    """The expression for what a user asked for."""
    import llguidance

    if structured.json is not None:
        expression = json_value(structured.json)
    elif structured.regex is not None:
        check_unicode(structured.regex, _PARAM)
        # Unicode's \d would let in digits that no reader of the output expects.
        regex = llguidance.regex_to_lark(structured.regex, "d")
        expression = f"/{regex}/" if regex else '""'
    elif structured.choice is not None:
        expression = f"({' | '.join(map(literal, structured.choice))})"
    elif structured.grammar is not None:
        expression = f"%lark {{\n{user_grammar(structured.grammar)}\n}}"
    else:
        expression = json_value({"type": "object"})
    check_unicode(expression, _PARAM)
    return expression


def user_grammar(text: str) -> str:
    """A whole Lark grammar, from Lark or GBNF."""
    from llguidance.gbnf_to_lark import gbnf_to_lark

    check_unicode(text, _PARAM)
    if _LARK.search(text):
        return text
    if (count := text.count("::=")) > _MOST_GBNF_RULES:
        raise RequestError(
            f"{_PARAM} has {count:,} GBNF rules, and the limit is {_MOST_GBNF_RULES:,}. "
            "Write the grammar in Lark.",
            _PARAM,
        )
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # the converter raises nothing narrower
        raise RequestError(
            f"The grammar is neither Lark with a `start` rule nor GBNF with a `root` rule: {error}",
            _PARAM,
        ) from None


def check_expressions(expressions: Mapping[str, str], param: str) -> None:
    """Refuse a broken part under its own name, which is its key. `param` names them all."""
    import llguidance

    def check_each(_: str) -> None:
        for name, expression in expressions.items():
            check_unicode(expression, name)
            validate = llguidance.LLMatcher.validate_grammar_with_warnings
            broken, reasons = validate(f"start: {expression}")
            if broken:
                raise refusal(reasons[0], name)

    on_deep_stack(check_each, "".join(expressions.values()), param)


def refusal(reason: str, param: str = _PARAM) -> RequestError:
    """llguidance's message, less its listing of the grammar."""
    lines = [line.strip() for line in reason.splitlines()]
    told = " ".join(line for line in lines if not _LISTING.match(line))
    told = _POSITION.sub("", told)
    if told.startswith("NoExtension"):
        told = "no text fits it"
    return RequestError(
        f"{param} cannot be enforced: {told[:_LONGEST_REASON].strip()}. Correct or simplify it.",
        param,
    )
