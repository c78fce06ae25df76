"""The bytes that a vocabulary entry stands for, as tokenizer.json's decoder defines them."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from tokenjet.core.errors import CheckpointError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_KNOWN_STEPS = {"ByteLevel", "Metaspace", "Replace", "ByteFallback", "Fuse", "Strip"}


def _byte_level_alphabet() -> dict[str, int]:
    """Printable Latin-1 stands for itself, and the other bytes take U+0100 onwards, in order."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = sorted(set(range(256)) - set(printable))
    alphabet = {chr(byte): byte for byte in printable}
    return alphabet | {chr(0x100 + index): byte for index, byte in enumerate(others)}


_ALPHABET = _byte_level_alphabet()


@dataclass(frozen=True, slots=True)
class Spelling:
    """How a vocabulary spells text. Knowing it lets a token be decoded without its neighbours."""

    kind: Literal["bytes", "pieces", "words"]
    replacements: tuple[tuple[str, str], ...] = ()
    byte_fallback: bool = False
    strips_first_space: bool = False  # a text's first token loses its leading space

    @classmethod
    def of_decoder(cls, decoder: dict[str, Any] | None) -> "Spelling":
        if decoder is None:
            return cls("words", strips_first_space=True)
        steps = {step["type"]: step for step in decoder.get("decoders", [decoder])}
        if unknown := sorted(steps.keys() - _KNOWN_STEPS):
            raise CheckpointError(
                f"tokenizer.json has a {unknown[0]} decoder, which is not supported. Use a "
                "byte-level or SentencePiece tokenizer, or set skip_tokenizer_init."
            )
        if "ByteLevel" in steps:
            return cls("bytes")
        replacements, strips = [], False
        for step in decoder.get("decoders", [decoder]):
            if step["type"] == "Replace" and "String" in step["pattern"]:
                replacements.append((step["pattern"]["String"], step["content"]))
            elif step["type"] == "Metaspace":
                replacements.append((step["replacement"], " "))
                strips |= step["prepend_scheme"] != "never"
            elif step["type"] == "Strip":
                strips |= step["content"] == " " and step["start"] > 0
        return cls("pieces", tuple(replacements), "ByteFallback" in steps, strips)

    def to_bytes(self, entry: str, added: bool) -> bytes:
        if self.kind == "words":
            return f" {entry}".encode()
        if self.kind == "bytes":
            if added or not all(char in _ALPHABET for char in entry):
                return entry.encode()
            return bytes(_ALPHABET[char] for char in entry)
        if self.byte_fallback and (match := _BYTE_TOKEN.fullmatch(entry)):
            return bytes.fromhex(match[1])
        for old, new in self.replacements:
            entry = entry.replace(old, new)
        return entry.encode()
