"""`speculative_config`, with vLLM's keys and meanings."""

import os
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from tokenjet.core.checks import FieldChecks, is_number
from tokenjet.core.errors import SettingError

MOST_DRAFTS = 15
_METHODS = {m: m for m in ("ngram", "draft_model", "eagle3", "mtp")} | {"ngram_gpu": "ngram"}
# All of vLLM's exact ways keep the target's distribution. The one here keeps its very tokens.
_VERIFIERS = dict.fromkeys(("standard", "strict", "probabilistic", "block"), "standard")
# Choices of vLLM's that cannot change an answer, and that the engine makes by itself.
_IGNORED = (
    "attention_backend", "disable_by_batch_size", "disable_padded_drafter_batch",
    "draft_sample_method", "draft_tensor_parallel_size", "enforce_eager", "max_model_len",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class SpeculativeConfig:
    method: str
    num_speculative_tokens: int  # 0 turns drafts off
    model: str | None = None  # a hub id or a folder
    revision: str | None = None
    prompt_lookup_min: int = 2
    prompt_lookup_max: int = 5
    rejection_sample_method: str = "standard"
    # For benchmarks. By position: the share of steps in which that draft and all before it stand.
    synthetic_acceptance_rates: tuple[float, ...] | None = None

    @staticmethod
    def of(given: object) -> "SpeculativeConfig":
        if not isinstance(given, Mapping):
            raise SettingError(
                'speculative_config must be a dict such as {"method": "ngram", '
                f'"num_speculative_tokens": 3}}, not {reprlib.repr(given)}.'
            )
        values: dict[str, Any] = {"num_speculative_tokens": 3}
        values |= {k: v for k, v in given.items() if v is not None and k not in _IGNORED}
        known = [field.name for field in fields(SpeculativeConfig)]
        if unknown := [key for key in values if key not in known]:
            raise SettingError(
                f"speculative_config's {unknown[0]!r} is not supported. Use only: "
                f"{', '.join(known)}."
            )
        if values.get("model") in ("ngram", "[ngram]"):
            values.setdefault("method", "ngram")
            del values["model"]
        if values == {"num_speculative_tokens": 0}:
            values["method"] = "mtp"
        named = "eagle3" in str(values.get("model")).lower()
        values.setdefault("method", "eagle3" if named else "draft_model")
        least, most = values.get("prompt_lookup_min"), values.get("prompt_lookup_max")
        if most == 1:
            values.setdefault("prompt_lookup_min", 1)
        if isinstance(least, int) and least > 5:
            values.setdefault("prompt_lookup_max", least)
        return SpeculativeConfig(**values)

    def __post_init__(self) -> None:
        check = FieldChecks(self, lambda text, _: SettingError(f"speculative_config's {text}"))
        if str(self.method).endswith("_mtp"):  # vLLM has a name for each family's
            check.store("method", "mtp")
        check.choice("method", _METHODS)
        check.integer("num_speculative_tokens", 0, MOST_DRAFTS)
        if isinstance(self.model, os.PathLike):
            check.store("model", os.fsdecode(self.model))
        if self.method in ("ngram", "mtp"):
            if self.model is not None:
                check.refuse("model", f"left out for the method {self.method}")
        elif not (isinstance(self.model, str) and self.model):
            check.refuse("model", f"a folder or a hub id for the method {self.method}")
        check.text("revision", optional=True)
        check.integer("prompt_lookup_max", 1, 64)
        check.integer("prompt_lookup_min", 1, self.prompt_lookup_max)
        check.choice("rejection_sample_method", _VERIFIERS | {"synthetic": "synthetic"})
        name, rates = "synthetic_acceptance_rates", self.synthetic_acceptance_rates
        if self.rejection_sample_method == "synthetic":
            if not _are_rates(rates, self.num_speculative_tokens):
                check.refuse(name, f"{self.num_speculative_tokens} falling numbers from 1 to 0")
            check.store(name, tuple(map(float, rates or ())))
        elif rates is not None:
            check.refuse(name, 'left out unless rejection_sample_method is "synthetic"')


def _are_rates(rates: object, count: int) -> bool:
    if not isinstance(rates, (list, tuple)) or len(rates) != count:
        return False
    bounded = [1, *rates, 0]
    return all(map(is_number, rates)) and bounded == sorted(bounded, reverse=True)
