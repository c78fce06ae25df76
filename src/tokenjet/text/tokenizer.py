"""Text to token ids and back, from a checkpoint's tokenizer.json."""

import json
import os
import secrets
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import tokenizers

from tokenjet.core.errors import CheckpointError, RequestError
from tokenjet.source import Fields, read_fields, read_text
from tokenjet.text.pieces import PieceEncoder, encode_with
from tokenjet.text.vocabulary import Spelling

_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_ID_LIMIT = 2**32  # the tokenizers library holds ids in 32 bits


class Tokenizer:
    """The tokenizer in a model's folder (`ModelSource.folder`). Threads may share it.

    Ids that it does not know, such as those that pad the model's vocabulary, decode to nothing.
    """

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder)
        self.config = _read_config(self.folder)
        self._backend = _load_backend(self.folder / "tokenizer.json")
        # As chat templates see them: {"bos_token": "<s>", ...}.
        self.named_tokens = {
            key: content
            for key, value in self.config.values.items()
            if key.endswith("_token") and (content := _content(value))
        }
        decoder = self._backend.decoder
        self.spelling = Spelling.of_decoder(json.loads(decoder.__getstate__()) if decoder else None)
        self._add_configured_tokens()
        self._follow_llama_settings()
        self._encoder = PieceEncoder(self._backend)

        added = self._backend.get_added_tokens_decoder()
        self.added_tokens = {id_: token.content for id_, token in added.items()}
        self._normalized_ids = frozenset(id_ for id_, token in added.items() if token.normalized)
        self._text_encoders: dict[frozenset[int], _TextEncoder] = {}
        self.vocab_size = max(self._backend.get_vocab_size(False), max(added, default=0) + 1)
        self.special_ids = frozenset(id_ for id_, token in added.items() if token.special)
        # An engine ends on this as well as on `ModelSource.eos_token_ids`.
        self.eos_token_id = self.token_id(self.named_tokens.get("eos_token", ""))
        self._bytes: dict[int, bytes] = {}

    def encode(
        self, text: str, add_special_tokens: bool = True, param: str = "prompt"
    ) -> list[int]:
        """Token ids, with the BOS that the tokenizer adds, if any. Other threads run meanwhile.

        `param` names the field in the `RequestError` for text that is not valid Unicode.
        """
        check_unicode(text, param)
        self._check_length(text, param, self._backend)
        return self._encoder.encode(text, add_special_tokens)

    def encode_chat(self, text: str, controls: frozenset[int], places: Sequence[int]) -> list[int]:
        """As `encode` with no BOS, but a control token around one of `places` stays text.

        So does one that only the normalizer makes. `places` are offsets in `text`, in order.
        """
        if not places and (self._backend.normalizer is None or not controls & self._normalized_ids):
            return self.encode(text, False, "messages")
        check_unicode(text, "messages")
        self._check_length(text, "messages", self._backend)
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        token_ids: list[int] = []
        run: list[int] = []  # since the template's last control token, which ended at `run_start`
        run_start = 0

        def end_run(end: int) -> None:
            spells = not controls.isdisjoint(run)
            token_ids.extend(
                self._as_text(text[run_start:end], controls, not run_start) if spells else run
            )
            run.clear()

        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if (
                token in controls
                and text[start:end].strip() == self.added_tokens[token].strip()
                and bisect_right(places, start) == bisect_right(places, end - 1)
            ):
                end_run(start)
                token_ids.append(token)
                run_start = end
            else:
                run.append(token)
        end_run(len(text))
        return token_ids

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """A whole text. To continue a prompt or to stream, use `Detokenizer`."""
        skipped = self.special_ids if skip_special_tokens else ()
        data = b"".join([self.token_bytes(id_) for id_ in token_ids if id_ not in skipped])
        text = data.decode(errors="replace")
        return text.removeprefix(" ") if self.spelling.strips_first_space else text

    def token_bytes(self, token_id: int) -> bytes:
        """A token's exact bytes, with its leading space. They may be part of a character."""
        data = self._bytes.get(token_id)
        if data is None:
            entry = self._backend.id_to_token(token_id) if 0 <= token_id < _ID_LIMIT else None
            if entry is None:
                return b""
            data = self.spelling.to_bytes(entry, token_id in self.added_tokens)
            self._bytes[token_id] = data
        return data

    def token_text(self, token_id: int) -> str:
        """A token alone, for logprobs. Part of a character shows as U+FFFD."""
        return self.token_bytes(token_id).decode(errors="replace")

    def token_id(self, entry: str) -> int | None:
        """The id of a vocabulary entry such as "<think>", if there is one."""
        return self._backend.token_to_id(entry)

    def added_token_id(self, entry: str) -> int | None:
        """Like `token_id`, for only those tokens that are never split or merged."""
        token_id = self.token_id(entry)
        return token_id if token_id in self.added_tokens else None

    def vocabulary(self) -> dict[str, int]:
        return self._backend.get_vocab()

    def to_json(self) -> str:
        """tokenizer.json, with the tokens that tokenizer_config.json adds."""
        return self._backend.to_str()

    def _check_length(self, text: str, param: str, backend: tokenizers.Tokenizer) -> None:
        """Where a server refuses a text before `backend` spends time and memory on it."""

    def _as_text(self, text: str, controls: frozenset[int], is_first: bool) -> list[int]:
        if controls not in self._text_encoders:
            self._text_encoders[controls] = _TextEncoder(self._backend, controls)
        encoder = self._text_encoders[controls]
        self._check_length(text, "messages", encoder.backend)
        return encoder.encode(text, is_first)

    def _add_configured_tokens(self) -> None:
        """tokenizer_config.json may add tokens, and make others special."""
        added = {
            token.content: token for token in self._backend.get_added_tokens_decoder().values()
        }
        changed = {}
        listed = self.config.section("added_tokens_decoder")
        for key in sorted(listed.values, key=lambda id_: (len(id_), id_)):
            entry = listed.section(key)
            flags = {flag: entry.flag(flag) for flag in _ADDED_TOKEN_FLAGS if flag in entry.values}
            token = tokenizers.AddedToken(entry.text("content"), **flags)
            if repr(token) != repr(added.get(token.content)):
                changed[token.content] = token
        names = [*self.named_tokens.values()]
        for key in ("extra_special_tokens", "additional_special_tokens"):
            if isinstance(extra := self.config.get(key), list):
                names += filter(None, map(_content, extra))
        for name in names:
            if name not in added and name not in changed:
                changed[name] = tokenizers.AddedToken(name, special=True, normalized=False)
            elif name in changed and name in self.named_tokens.values():
                changed[name].special = True
        if changed:
            self._backend.add_tokens([*changed.values()])

    def _follow_llama_settings(self) -> None:
        """Old files put a space after each special token. transformers does only if `legacy`."""
        is_llama = self.config.text("tokenizer_class", "").startswith("LlamaTokenizer")
        if not (is_llama and self.spelling.byte_fallback):
            return
        prefixed = self.config.flag("add_prefix_space", True)
        scheme = "never" if not prefixed else "always" if self.config.flag("legacy") else "first"
        self._backend.normalizer = None
        self._backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace("▁", scheme, split=False)
        self.spelling = Spelling("pieces", self.spelling.replacements, True, prefixed)


class _TextEncoder:
    """The tokenizer without its control tokens. The two share one vocabulary in memory."""

    def __init__(self, full: tokenizers.Tokenizer, controls: frozenset[int]) -> None:
        self.backend = tokenizers.Tokenizer(full.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if getattr(full, stage) is not None:
                setattr(self.backend, stage, getattr(full, stage))
        added = full.get_added_tokens_decoder()
        kept = {id_: token for id_, token in added.items() if id_ not in controls}
        # Stands for the token before a text, since some tokenizers put a space before the first.
        self._before = secrets.token_hex(16)
        before = tokenizers.AddedToken(self._before, normalized=False)
        self.backend.add_tokens([*kept.values(), before])
        self._full_ids = {self.backend.token_to_id(t.content): id_ for id_, t in kept.items()}
        # A vocabulary may hold a control token as an ordinary piece too.
        self._pieces = {
            id_: added[id_].content for id_ in controls if full.model.id_to_token(id_) is not None
        }

    def encode(self, text: str, is_first: bool) -> list[int]:
        found = encode_with(self.backend, text if is_first else self._before + text)
        token_ids = []
        for token in found if is_first else found[1:]:
            if token in self._pieces and self._pieces[token] in text:
                letters = map(self.backend.model.tokenize, self._pieces[token])
                token_ids += [piece.id for letter in letters for piece in letter]
            else:
                token_ids.append(self._full_ids.get(token, token))
        return token_ids


def check_unicode(text: str, param: str) -> None:
    """Refuse lone surrogates, which JSON escapes and undecodable arguments can carry."""
    if not isinstance(text, str):
        raise RequestError(f"{param} must be a string, not {type(text).__name__}.", param)
    if text.isascii():
        return
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{param} holds the lone surrogate U+{ord(text[error.start]):04X}, which is not "
            "valid Unicode. Remove it, or send the whole character.",
            param,
        ) from None


def _load_backend(path: Path) -> tokenizers.Tokenizer:
    if not path.is_file():
        raise FileNotFoundError(
            f"{path.parent} has no tokenizer.json. Write one with transformers' "
            "AutoTokenizer.save_pretrained, or set skip_tokenizer_init and send token ids."
        )
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library raises nothing narrower
        raise CheckpointError(f"{path} is damaged: {error}. Download the model again.") from None
    # Settings left from training would silently cut or pad prompts.
    backend.no_truncation()
    backend.no_padding()
    return backend


def _read_config(folder: Path) -> Fields:
    config = read_fields(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in config.values:
        return config
    older = read_fields(folder / "special_tokens_map.json")
    return Fields(config.where, {**config.values, **older.values})


def _content(token: Any) -> str | None:
    """A token in a config is its text, or an object with the text under `content`."""
    content = token.get("content") if isinstance(token, dict) else token
    return content if isinstance(content, str) else None
