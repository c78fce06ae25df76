"""Whether a finished call's arguments fit a strict tool's schema, or a custom tool's grammar.

Under `auto` the grammar lets prose through, and the readers find calls in prose too. llguidance
judges those, so that a schema means the same here as in a mask.
"""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from time import thread_time
from typing import Any

from tokenjet.text import lark
from tokenjet.text.deep_stack import on_deep_stack
from tokenjet.text.stream import Checks
from tokenjet.text.tokenizer import check_unicode

# Checks run beside other clients' streams, so an answer's get this much of the CPU in all.
_FIRST_SECONDS, _SECONDS_PER_CHAR = 0.05, 2e-5
# JSON Schema takes 2.0 for an integer, and llguidance does not.
_ZERO_FRACTION = re.compile(r"\.0+$")


class _Number(str):
    """As it was written: a float would round it, or give it an exponent that a range refuses."""


class _Schema:
    """A grammar wants keys in the schema's order. So a second one has them sorted."""

    def __init__(self, expression: str, vocabulary: Any) -> None:
        import llguidance

        self._listed: set[str] = set()
        schema = json.loads(expression.removeprefix("%json "), object_hook=self._note_properties)
        self._own, self._sorted = (
            llguidance.LLMatcher(vocabulary, f"start: {each}", log_level=0)
            for each in (expression, f"%json {json.dumps(schema, sort_keys=True)}")
        )

    def fits(self, arguments: str, deadline: float) -> bool:
        try:
            value = json.loads(arguments, parse_float=_Number, parse_int=_Number)
            as_written = arguments.replace("\x7f", r"\u007f")
            matches = partial(_matches, deadline=deadline)
            return matches(self._own, as_written) or matches(self._sorted, self._tidy(value))
        except (ValueError, RecursionError):
            return False

    def _note_properties(self, schema: dict[str, Any]) -> dict[str, Any]:
        if isinstance(properties := schema.get("properties"), dict):
            self._listed.update(properties)
        return schema

    def _tidy(self, value: Any) -> str:
        """JSON with no spaces and sorted keys, of which the unlisted come last."""
        if isinstance(value, dict):
            keys = sorted(value, key=lambda key: (key not in self._listed, key))
            return "{" + ",".join(f"{lark.literal(k)}:{self._tidy(value[k])}" for k in keys) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self._tidy, value)) + "]"
        return _ZERO_FRACTION.sub("", value) if isinstance(value, _Number) else lark.literal(value)


class _InputGrammar:
    """For the argument `input`. A mask cannot hold text to a grammar through JSON's escapes."""

    def __init__(self, grammar: str, vocabulary: Any) -> None:
        import llguidance

        self._matcher = llguidance.LLMatcher(vocabulary, grammar, log_level=0)
        if self._matcher.is_error():
            raise lark.refusal(self._matcher.get_error(), "tools")

    def fits(self, arguments: str, deadline: float) -> bool:
        with suppress(ValueError, RecursionError):
            match json.loads(arguments):
                case {"input": str(text)}:
                    return _matches(self._matcher, text, deadline)
        return False


def _matches(original: Any, text: str, deadline: float) -> bool:
    matcher = original.deep_copy()
    fed = all(thread_time() < deadline and matcher.consume_token(byte) for byte in text.encode())
    return fed and matcher.is_accepting()


Schemas = Mapping[str, _Schema | _InputGrammar | None]


def compile_schemas(tools: tuple[tuple[str, str | None], ...]) -> Schemas:
    """From each name and its `lark.json_value`, or None if it may not be called. This is slow."""
    import llguidance

    vocabulary = llguidance.LLTokenizer("byte")

    def compile_each(_: str) -> Schemas:
        return {name: _Schema(rule, vocabulary) if rule else None for name, rule in tools}

    return on_deep_stack(compile_each, "".join(rule or "" for _, rule in tools), "tools")


def compile_inputs(tools: tuple[tuple[str, str], ...]) -> Schemas:
    """From each name and the Lark grammar of its input. This is slow."""
    import llguidance

    vocabulary = llguidance.LLTokenizer("byte")

    def compile_each(whole: str) -> Schemas:
        check_unicode(whole, "tools")
        from_lark = llguidance.LLMatcher.grammar_from_lark
        return {name: _InputGrammar(from_lark(text), vocabulary) for name, text in tools}

    return on_deep_stack(compile_each, "\n".join(text for _, text in tools), "tools")


def checks_for_answer(schemas: Schemas) -> Checks:
    """A call that there is no time left to check does not fit."""
    seconds = _FIRST_SECONDS

    def check(schema: _Schema | _InputGrammar | None, arguments: str) -> bool:
        nonlocal seconds
        deadline = thread_time() + seconds + _SECONDS_PER_CHAR * len(arguments)
        fits = schema is not None and schema.fits(arguments, deadline)
        seconds = deadline - thread_time()
        return fits

    return {name: partial(check, schema) for name, schema in schemas.items()}
