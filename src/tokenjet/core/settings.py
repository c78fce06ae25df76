"""What a user may set when starting an engine, with vLLM's names and meanings."""

import json
import os
import re
from dataclasses import KW_ONLY, Field, asdict, dataclass, field
from types import UnionType
from typing import Any, get_args, get_origin

from tokenjet.core.checks import FieldChecks
from tokenjet.core.errors import RequestError, SettingError
from tokenjet.core.params import SamplingParams
from tokenjet.core.speculative import SpeculativeConfig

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
# vLLM's names for what a checkpoint already is, each with the weight formats that it stands for.
QUANTIZATIONS = {
    **dict.fromkeys(("awq", "awq_marlin", "auto_awq"), ("awq",)),
    **dict.fromkeys(("gptq", "gptq_marlin", "auto_gptq"), ("gptq", "gptq_v2")),
    **dict.fromkeys(("modelopt", "modelopt_fp4", "modelopt_mixed"), ("fp8", "nvfp4")),
    **dict.fromkeys(("mxfp4", "gpt_oss_mxfp4"), ("mxfp4",)),
    **dict.fromkeys(("moe_wna16", "auto-round"), ("awq", "gptq", "gptq_v2")),
    "compressed-tensors": ("compressed_int", "fp8", "nvfp4", "w8a16"),
}
_KV_CACHE_DTYPES = {"auto": "auto", "fp8": "fp8", "fp8_e4m3": "fp8", "float8_e4m3fn": "fp8"}
_LOGPROBS_MODES = ("raw_logprobs", "processed_logprobs", "raw_logits", "processed_logits")
_GENERATION_KEYS = (
    *("temperature", "top_p", "top_k", "min_p", "max_new_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
)


def setting(default: Any, help_text: str, *short_flags: str, secret: bool = False) -> Any:
    """A field that is also a flag: a dict takes JSON, and a tuple several words."""
    metadata = {"help": help_text, "short_flags": short_flags}
    return field(default=default, repr=not secret, metadata=metadata)


def kinds_of(setting: Field[Any]) -> list[Any]:
    """The classes that its value may have, as `[dict, NoneType]` for `dict[str, int] | None`."""
    options = get_args(setting.type) if isinstance(setting.type, UnionType) else (setting.type,)
    return [get_origin(option) or option for option in options]


@dataclass(frozen=True, slots=True)
class EngineSettings:
    """Checked settings, each in one spelling. The runner resolves every None and "auto".

    Each is an argument of `LLM` and a flag of every command. They reach other processes as JSON.
    """

    model: str  # a hub id or a folder
    _: KW_ONLY
    runner: str = setting("auto", "generate, or pooling to embed. auto follows the model's files.")
    dtype: str = setting("auto", "auto, bfloat16, float16 or float32.")
    device: str = setting("auto", "auto, cpu, cuda or cuda:N.")
    revision: str | None = setting(None, "A branch, tag or commit on the hub.")
    download_dir: str | None = setting(None, "The hub's cache. Default: Hugging Face's own.")
    tokenizer: str | None = setting(None, "An id or a folder, for a tokenizer and chat template.")
    tokenizer_revision: str | None = setting(None, "The tokenizer's branch, tag or commit.")
    hf_overrides: dict[str, Any] | None = setting(None, "Values that replace config.json's.")
    generation_config: str = setting(
        "auto", "Sampling defaults: auto for the model's, vllm for none, or another folder's."
    )
    override_generation_config: dict[str, Any] | None = setting(
        None, "Values that replace those defaults."
    )
    scheduling_policy: str = setting("fcfs", "fcfs, or priority: the lowest number goes first.")
    tensor_parallel_size: int = setting(
        1, "Split the model over this many GPUs, or CPU processes.", "-tp"
    )
    max_model_len: int | None = setting(
        None, "The most tokens in a prompt and its answer. Default: as many as fit."
    )
    max_num_seqs: int | None = setting(None, "The most requests that run at once.")
    max_num_batched_tokens: int | None = setting(None, "The most tokens in one step.")
    gpu_memory_utilization: float = setting(
        0.9, "The share of the GPU's memory for weights, a step and the KV cache."
    )
    kv_cache_memory_bytes: int | None = setting(
        None, "The KV cache's size, in place of that share."
    )
    block_size: int = setting(16, "Tokens in a KV block.")
    kv_cache_dtype: str = setting("auto", "auto or fp8.")
    quantization: str | None = setting(None, "fp8 quantizes the weights as they load.", "-q")
    speculative_config: dict[str, Any] | None = setting(
        None, "Drafts to verify: method (ngram, draft_model, eagle3, mtp), model, and more."
    )
    enable_prefix_caching: bool = setting(True, "Reuse the KV of prompts that start alike.")
    enable_lora: bool = setting(False, "Take requests for LoRA adapters.")
    max_loras: int = setting(1, "The most adapters in one step. Requests for others wait.")
    max_lora_rank: int = setting(16, "The highest rank that an adapter may have.")
    max_cpu_loras: int | None = setting(
        None, "Adapters that the Python API keeps in host memory. Default: max_loras, or 16."
    )
    enforce_eager: bool = setting(False, "Use no CUDA graphs.")
    batch_invariant: bool = setting(False, "The same bits in any batch. Or $VLLM_BATCH_INVARIANT.")
    enable_sleep_mode: bool = setting(False, "Let sleep() give the GPU's memory back.")
    logprobs_mode: str = setting(
        "raw_logprobs", "Or processed_logprobs, raw_logits or processed_logits."
    )
    skip_tokenizer_init: bool = setting(False, "Load no tokenizer: token ids in, token ids out.")
    seed: int | None = setting(0, "Seeds the requests that have no seed of their own.")

    def __post_init__(self) -> None:
        check = FieldChecks(self, SettingError)
        for name in ("model", "download_dir", "tokenizer", "generation_config"):
            if isinstance(path := getattr(self, name), os.PathLike):
                check.store(name, os.fsdecode(path))
        check.text("model")
        check.choice("runner", {name: name for name in ("auto", "generate", "pooling")})
        check.choice("dtype", _DTYPES)
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]+)?", str(self.device)):
            check.refuse("device", "auto, cpu, cuda or cuda:N")
        check.store("device", str(self.device))
        for name in ("revision", "download_dir", "tokenizer", "tokenizer_revision"):
            check.text(name, optional=True)
        self._check_overrides(check)
        check.choice("scheduling_policy", {"fcfs": "fcfs", "priority": "priority"})
        check.integer("tensor_parallel_size", 1, 1024)
        check.integer("max_model_len", 2, optional=True)
        check.integer("max_num_seqs", 1, optional=True)
        check.integer("max_num_batched_tokens", 1, optional=True)
        check.number("gpu_memory_utilization", 0, 1, above=True)
        check.integer("kv_cache_memory_bytes", 1, 2**50, optional=True)
        check.integer("block_size", 1, 2**16)
        check.choice("kv_cache_dtype", _KV_CACHE_DTYPES)
        if self.quantization not in (None, "fp8", *QUANTIZATIONS):
            raise SettingError(
                f'quantization={self.quantization!r} is not supported. Use "fp8", or leave it '
                "out: a checkpoint's own quantization is read from its config.",
                "quantization",
            )
        if self.speculative_config is not None:
            check.store("speculative_config", asdict(SpeculativeConfig.of(self.speculative_config)))
        for name in ("enable_prefix_caching", "enforce_eager", "skip_tokenizer_init"):
            check.flag(name)
        check.flag("enable_lora")
        check.integer("max_loras", 1, 1024)
        check.integer("max_lora_rank", 1, 512)
        check.integer("max_cpu_loras", self.max_loras, optional=True)
        check.flag("enable_sleep_mode")
        check.flag("batch_invariant")
        if os.environ.get("VLLM_BATCH_INVARIANT", "").lower() not in ("", "0", "false"):
            check.store("batch_invariant", True)
        check.choice("logprobs_mode", {mode: mode for mode in _LOGPROBS_MODES})
        check.integer("seed", -(2**63), 2**64 - 1, optional=True)

    def _check_overrides(self, check: FieldChecks) -> None:
        check.text("generation_config")
        for name in ("hf_overrides", "override_generation_config"):
            try:
                check.store(name, json.loads(json.dumps({**(getattr(self, name) or {})})) or None)
            except (TypeError, ValueError, RecursionError):
                check.refuse(name, "a dict that JSON can hold")
        name = "override_generation_config"
        if not self.sampling_overrides.keys() <= {*_GENERATION_KEYS, "max_tokens"}:
            check.refuse(name, f"a dict of only {', '.join(_GENERATION_KEYS)}")
        try:
            SamplingParams(**self.sampling_overrides)
        except RequestError as error:
            raise SettingError(f"In {name}, {error}", name) from None

    @property
    def sampling_overrides(self) -> dict[str, Any]:
        """`override_generation_config`, under `SamplingParams`' names."""
        given = self.override_generation_config or {}
        return {key.replace("_new_", "_"): value for key, value in given.items()}
