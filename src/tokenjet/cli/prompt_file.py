"""Reads a file of prompts as people save them: text or JSON Lines, in any Unicode encoding."""

import codecs
import json
import re
import sys
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from tokenjet.core.errors import RequestError
from tokenjet.core.params import SamplingParams, StructuredOutputsParams

# UTF-32 comes first, as its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_LINE_END = re.compile(r"\r*\n|\r")  # not str.splitlines: a prompt may hold U+2028 or a form feed
_INVISIBLE = "\ufeff\x1a"  # marks left by joining files, and DOS's end of file
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PROMPT_KEYS = ("prompt", "prompt_token_ids", "messages")
_SAMPLING_KEYS = frozenset(field.name for field in fields(SamplingParams))
_UNLIMITED = SamplingParams(max_tokens=None)
_FAULTS_SHOWN = 10


@dataclass(frozen=True, slots=True)
class PromptLine:
    number: int  # from 1, counting blank lines
    fields: dict[str, Any]  # as written; a line of text is {"prompt": text}
    sampling: dict[str, Any]  # those that are arguments of SamplingParams


def read_prompts(path: Path, encoding: str | None = None) -> list[PromptLine]:
    """`-` is standard input. Raises a `RequestError` that names the bad lines by number."""
    piped = str(path) == "-"
    name = "standard input" if piped else str(path)
    text = _decode(sys.stdin.buffer.read() if piped else path.read_bytes(), encoding, name)
    lines = {
        number: line
        for number, raw in enumerate(_LINE_END.split(text), 1)
        if (line := raw.strip(_INVISIBLE)).strip()
    }
    if not lines:
        raise RequestError(f"{name} has no prompts. Write one on each line.")
    num_records = sum(map(_is_record, lines.values()))
    if path.suffix.lower() not in _JSON_SUFFIXES and 2 * num_records < len(lines):
        return [PromptLine(number, {"prompt": line}, {}) for number, line in lines.items()]
    if next(iter(lines.values())).strip() in ("[", "{", "[{"):
        raise RequestError(
            f"{name} spreads its JSON over several lines. Write one object on each line, "
            "as `jq -c '.[]'` does for an array."
        )
    prompts, faults = [], []
    for number, line in lines.items():
        try:
            prompts.append(_parse(number, line))
        except RequestError as error:
            faults.append(f"{name}, line {number}: {error}")
    if len(faults) > _FAULTS_SHOWN:
        faults[_FAULTS_SHOWN:] = [f"{len(faults) - _FAULTS_SHOWN} more lines are bad."]
    if faults:
        raise RequestError("\n".join(faults))
    return prompts


def _decode(data: bytes, encoding: str | None, name: str) -> str:
    encoding = encoding or _detect_encoding(data)
    try:
        text = data.decode(encoding)
    except LookupError:
        raise RequestError(f"--encoding {encoding} is unknown. Try utf-8 or cp1252.") from None
    except UnicodeDecodeError as error:
        number = len(_LINE_END.split(data[: error.start].decode(encoding, "replace")))
        raise RequestError(
            f"{name}, line {number}: this is not {encoding} text. Save the file as UTF-8, or "
            "name its encoding, as in --encoding cp1252."
        ) from None
    if "\0" in text:
        number = len(_LINE_END.split(text.partition("\0")[0]))
        raise RequestError(f"{name}, line {number}: there is a NUL byte. Save it as UTF-8 text.")
    return text


def _detect_encoding(data: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero that is half of each ASCII character.
    even, odd = data[0::2].count(0), data[1::2].count(0)
    if len(data) % 2 == 0 and max(even, odd) > len(data) // 16:
        return "utf-16-be" if even > odd else "utf-16-le"
    return "utf-8"


def _is_record(line: str) -> bool:
    """Whether a line starts like JSON that holds a prompt, even if it is broken further on."""
    return line.lstrip(" \t[").startswith("{") and any(f'"{key}"' in line for key in _PROMPT_KEYS)


def _parse(number: int, line: str) -> PromptLine:
    try:
        record = json.loads(line.strip(), parse_constant=_constant)
    except json.JSONDecodeError as error:
        message = f"this is not JSON: {error.msg.removesuffix(' at')} at column {error.colno}."
        raise RequestError(f'{message} A line looks like {{"prompt": "Hello"}}.') from None
    except (RecursionError, ValueError):
        raise RequestError("the JSON nests too deeply, or holds too long a number.") from None
    if isinstance(record, str):
        record = {"prompt": record}
    if not isinstance(record, dict):
        raise RequestError('a line holds one object, such as {"prompt": "Hello"}, or a string.')
    given = {key: value for key, value in record.items() if value is not None}
    if sum(key in given for key in _PROMPT_KEYS) != 1:
        raise RequestError(
            f"it needs exactly one of {', '.join(_PROMPT_KEYS)}, "
            f"and has {', '.join(given) or 'no fields'}."
        )
    if not isinstance(given.get("prompt", ""), str):
        raise RequestError("prompt must be a string. Token ids go in prompt_token_ids.")
    sampling = {key: _whole(value) for key, value in given.items() if key in _SAMPLING_KEYS}
    if isinstance(structured := sampling.get("structured_outputs"), dict):
        try:
            sampling["structured_outputs"] = StructuredOutputsParams(**structured)
        except TypeError:
            kinds = ", ".join(field.name for field in fields(StructuredOutputsParams))
            raise RequestError(f"structured_outputs takes only one of {kinds}.") from None
    replace(_UNLIMITED, **sampling)  # raises for a bad value
    return PromptLine(number, record, sampling)


def _constant(name: str) -> float | None:
    """A table's empty cell is exported as NaN."""
    return None if name == "NaN" else float(name)


def _whole(value: Any) -> Any:
    """A table with gaps exports its integers as 64.0."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
