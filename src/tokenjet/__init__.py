"""An LLM inference engine for NVIDIA GPUs, in Python and Triton."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenjet.core.errors import ModelError
    from tokenjet.core.lora import LoRARequest
    from tokenjet.core.outputs import CompletionOutput, RequestOutput
    from tokenjet.core.params import (
        PoolingParams,
        RequestOutputKind,
        SamplingParams,
        StructuredOutputsParams,
    )
    from tokenjet.frontend.async_llm import AsyncLLM
    from tokenjet.frontend.engine_args import AsyncEngineArgs, EngineArgs
    from tokenjet.frontend.inputs import TextPrompt, TokensPrompt
    from tokenjet.frontend.llm import LLM
    from tokenjet.frontend.script_tokenizer import get_tokenizer

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "CompletionOutput",
    "EngineArgs",
    "LoRARequest",
    "ModelError",
    "PoolingParams",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "get_tokenizer",
]

# OpenMP's threads otherwise spin between ops, and one busy core then holds all of them up.
# It reads this once, as torch is imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

# Imported on first use, so that `tokenjet.ops` and `tokenjet --help` do not pay for the engine.
_HOMES = {
    "LLM": "frontend.llm",
    "AsyncLLM": "frontend.async_llm",
    "EngineArgs": "frontend.engine_args",
    "AsyncEngineArgs": "frontend.engine_args",
    "TextPrompt": "frontend.inputs",
    "TokensPrompt": "frontend.inputs",
    "get_tokenizer": "frontend.script_tokenizer",
    "RequestOutputKind": "core.params",
    "LoRARequest": "core.lora",
    "ModelError": "core.errors",
    "CompletionOutput": "core.outputs",
    "RequestOutput": "core.outputs",
    "PoolingParams": "core.params",
    "SamplingParams": "core.params",
    "StructuredOutputsParams": "core.params",
}


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
