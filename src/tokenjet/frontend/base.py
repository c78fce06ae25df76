"""What `LLM` and `AsyncLLM` share: the start, and what scripts ask about the model."""

from collections.abc import Mapping
from dataclasses import fields
from functools import cached_property, lru_cache
from operator import attrgetter
from typing import Any, Self

from tokenjet.core.params import SamplingParams
from tokenjet.core.step import Limits
from tokenjet.engine.core import EngineCore
from tokenjet.engine.launch import launch
from tokenjet.frontend.compat import read_settings
from tokenjet.frontend.engine_args import EngineArgs
from tokenjet.frontend.inputs import InputProcessor
from tokenjet.frontend.script_tokenizer import ScriptTokenizer

_FIELDS = tuple(field.name for field in fields(SamplingParams))
_values = attrgetter(*_FIELDS)


@lru_cache(16, typed=True)
def _checked(*values: Any) -> SamplingParams:
    """Scripts repeat a few settings, and checking them costs more than a prompt does."""
    return SamplingParams(**dict(zip(_FIELDS, values, strict=True)))


class BaseLLM:
    def _start(self, model: Any, settings: Mapping[str, Any]) -> EngineCore:
        self.settings = read_settings(model, settings)
        core, source, tokenizer = launch(self.settings)
        self.input_processor = InputProcessor(
            source, core.limits, tokenizer, self.settings.seed, stop_at_context=True
        )
        return core

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def get_tokenizer(self) -> ScriptTokenizer:
        return self._script_tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What the model's generation_config.json asks for, in a copy to change."""
        return self.input_processor.default_params.clone()

    @property
    def model_config(self) -> Limits:
        """The sizes that the engine settled on, such as `max_model_len`."""
        return self.input_processor.limits

    @property
    def llm_engine(self) -> Self:
        """Where vLLM's scripts look for `model_config`."""
        return self

    @cached_property
    def _script_tokenizer(self) -> ScriptTokenizer:
        tokenizer = self.input_processor.need_tokenizer("get_tokenizer")
        return ScriptTokenizer(tokenizer, self.settings.tokenizer or self.settings.model)

    def _snapshot(self, params: Any) -> Any:
        """What is not a `SamplingParams` is left for the input processor to refuse."""
        if params is None:
            return self.input_processor.default_params
        if not isinstance(params, SamplingParams):
            return params
        try:
            return _checked(*_values(params))
        except TypeError:  # it holds a list or a dict
            return params.clone()
