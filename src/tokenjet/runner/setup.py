"""Resolve the settings that depend on the machine: the device, the dtype and the step's size."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch

from tokenjet.core.errors import EngineError, SettingError
from tokenjet.core.settings import QUANTIZATIONS, EngineSettings
from tokenjet.kernels.launch import missing_tools
from tokenjet.source import ModelSource


@dataclass(frozen=True, slots=True)
class Setup:
    device: torch.device
    dtype: torch.dtype
    cache_dtype: torch.dtype
    max_len: int  # the context, before it is fitted to the memory
    max_seqs: int
    max_tokens: int
    block_size: int
    logprobs_mode: str = "raw_logprobs"
    invariant: bool = False

    def on_device(self) -> AbstractContextManager[object]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()


def host_memory_bytes() -> int:
    try:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    except (AttributeError, ValueError):  # Windows
        return 16 << 30


def _choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    count = torch.cuda.device_count()
    index = int(name.partition(":")[2] or (torch.cuda.current_device() if count else 0))
    if index >= count:
        raise SettingError(
            f"device={name!r}, but PyTorch {torch.__version__} sees {count} CUDA devices. "
            'Check the driver and CUDA_VISIBLE_DEVICES, or set device="cpu".'
        )
    if torch.cuda.get_device_capability(index) < (8, 0):
        raise SettingError(
            f"{torch.cuda.get_device_name(index)} is older than compute capability 8.0, which "
            'the kernels need. Set device="cpu".'
        )
    if problem := missing_tools():
        raise EngineError(problem)
    return torch.device("cuda", index)


def _choose_dtype(source: ModelSource, name: str, device: torch.device) -> torch.dtype:
    if name == "auto":
        name = source.spec.dtype
        if device.type == "cuda":
            name = "bfloat16" if name == "float32" else name
        elif 4 * sum(path.stat().st_size for path in source.weight_files()) < host_memory_bytes():
            name = "float32"  # most CPUs have no 16-bit arithmetic
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def check_ranks(settings: EngineSettings, group: object) -> None:
    if group is None and settings.tensor_parallel_size > 1:
        raise SettingError(
            f"tensor_parallel_size={settings.tensor_parallel_size}, but this runs on one rank "
            "only. Leave that setting out."
        )


def _check_quantization(source: ModelSource, name: str | None) -> None:
    declared = sorted({rule.format for rule in source.spec.quantization})
    if name in QUANTIZATIONS and set(declared).isdisjoint(QUANTIZATIONS[name]):
        actual = " and ".join(declared) or "unquantized"
        raise SettingError(
            f"quantization={name!r}, but the checkpoint is {actual}. "
            "Leave the setting out, or load a checkpoint that was quantized that way.",
            "quantization",
        )


def resolve(source: ModelSource, settings: EngineSettings) -> Setup:
    _check_quantization(source, settings.quantization)
    trained_len = source.spec.max_len
    if (settings.max_model_len or 0) > trained_len:
        raise SettingError(
            f"max_model_len={settings.max_model_len} is more than the model's context of "
            f"{trained_len} tokens. Set max_model_len={trained_len} or less."
        )
    device = _choose_device(settings.device)
    dtype = _choose_dtype(source, settings.dtype, device)
    on_gpu, fp8_cache = device.type == "cuda", settings.kv_cache_dtype == "fp8"
    max_tokens = settings.max_num_batched_tokens or (8192 if on_gpu else 2048)
    max_len = settings.max_model_len or trained_len
    max_seqs = min(settings.max_num_seqs or (512 if on_gpu else 64), max_tokens)
    if not on_gpu and (settings.kv_cache_memory_bytes or 0) > host_memory_bytes():
        raise SettingError(
            f"kv_cache_memory_bytes={settings.kv_cache_memory_bytes:,} is more than this machine's "
            f"{host_memory_bytes():,} bytes of memory. Lower it, or leave it out."
        )
    return Setup(
        device=device,
        dtype=dtype,
        cache_dtype=torch.float8_e4m3fn if fp8_cache else dtype,
        max_len=max_len,
        max_seqs=max_seqs,
        max_tokens=min(max_tokens, max_seqs * max_len),
        block_size=settings.block_size,
        logprobs_mode=settings.logprobs_mode,
        invariant=settings.batch_invariant,
    )
