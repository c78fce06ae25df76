"""What a user may set when starting an engine, with vLLM's names and meanings."""

import os
import re
from dataclasses import KW_ONLY, dataclass

from tokenjet.core.checks import FieldChecks
from tokenjet.core.errors import SettingError

_DTYPES = {
    "auto": "auto",
    "bfloat16": "bfloat16",
    "bf16": "bfloat16",
    "float16": "float16",
    "fp16": "float16",
    "half": "float16",
    "float32": "float32",
    "fp32": "float32",
    "float": "float32",
}
_KV_CACHE_DTYPES = {"auto": "auto", "fp8": "fp8", "fp8_e4m3": "fp8", "float8_e4m3fn": "fp8"}


@dataclass(frozen=True, slots=True)
class EngineSettings:
    """Checked settings, each in one spelling. The runner resolves every None and "auto"."""

    model: str  # a hub id or a folder
    _: KW_ONLY
    dtype: str = "auto"  # auto, bfloat16, float16 or float32
    device: str = "auto"  # auto, cpu, cuda or cuda:N
    revision: str | None = None
    tensor_parallel_size: int = 1  # ranks that share the model, a process and a GPU each
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    block_size: int = 16
    kv_cache_dtype: str = "auto"  # auto or fp8
    quantization: str | None = None  # None or fp8
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    skip_tokenizer_init: bool = False
    seed: int | None = 0  # for requests without a seed of their own; None differs in every run

    def __post_init__(self) -> None:
        check = FieldChecks(self, lambda message, _: SettingError(message))
        if isinstance(self.model, os.PathLike):
            check.store("model", os.fsdecode(self.model))
        check.text("model")
        check.choice("dtype", _DTYPES)
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", str(self.device)):
            check.refuse("device", "auto, cpu, cuda or cuda:N")
        check.store("device", str(self.device))
        check.text("revision", optional=True)
        check.integer("tensor_parallel_size", 1, 1024)
        check.integer("max_model_len", 2, optional=True)
        check.integer("max_num_seqs", 1, optional=True)
        check.integer("max_num_batched_tokens", 1, optional=True)
        check.number("gpu_memory_utilization", 0, 1, above=True)
        check.integer("kv_cache_memory_bytes", 1, 2**50, optional=True)
        check.integer("block_size", 1, 2**16)
        check.choice("kv_cache_dtype", _KV_CACHE_DTYPES)
        if self.quantization not in (None, "fp8"):
            raise SettingError(
                f'quantization={self.quantization!r} is not supported. Use "fp8", or leave it '
                "out: a checkpoint's own quantization is read from its config."
            )
        for name in ("enable_prefix_caching", "enforce_eager", "skip_tokenizer_init"):
            check.flag(name)
        check.integer("seed", -(2**63), 2**64 - 1, optional=True)
