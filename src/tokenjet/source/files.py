"""A checkpoint's files: reading the small ones, and which hold the weights."""

import json
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from tokenjet.core.errors import CheckpointError
from tokenjet.core.fields import Fields

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
GPTQ_CONFIG = "quantize_config.json"


def read_text(path: Path) -> str:
    """Read UTF-8 as editors save it, with any BOM and any line ends."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise CheckpointError(
            f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8."
        ) from None
    if text.startswith("version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer. Run `git lfs pull` in its folder.")
    return text


def read_fields(path: Path) -> Fields:
    """Read a JSON object. A file that does not exist gives an empty one."""
    if not path.exists():
        return Fields(str(path), {})
    try:
        values = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        read_text(path)  # raises for a file that is not text, or is a pointer to one
        raise CheckpointError(
            f"{path} is not valid JSON: {error}. Correct it, or download the model again."
        ) from None
    if not isinstance(values, dict):
        raise CheckpointError(f"{path} must hold a JSON object. Download the model again.")
    return Fields(str(path), values)


def single_names(folder: Path) -> list[str]:
    """The names that unsharded weights may have: transformers' first, and then AutoGPTQ's."""
    gptq = read_fields(folder / GPTQ_CONFIG)
    if not gptq.values:
        return [SINGLE]
    usual = f"gptq_model-{gptq.get('bits', 4)}bit-{gptq.get('group_size', -1)}g"
    stated = gptq.text("model_file_base_name", "") or usual
    return [SINGLE, *(PurePosixPath(f"{base}.safetensors").name for base in (stated, usual))]


def weight_names(folder: Path, otherwise: str = SINGLE) -> list[str]:
    """A single file comes before an index, as in transformers, unless it is one of its shards.

    Quantizers put an MTP head beside a single file in that way.
    """
    for name in single_names(folder):
        index = read_fields(path := folder / f"{name}.index.json")
        if (folder / name).is_file() and name not in index.section("weight_map").values.values():
            return [name]
        if path.is_file():
            return _shard_names(index)
    return [otherwise]


def _shard_names(index: Fields) -> list[str]:
    shards = index.section("weight_map")
    names = sorted({shards.text(tensor) for tensor in shards.values})
    if not names:
        raise index.invalid("weight_map", "a map from tensors to files")
    for name in names:
        path = PurePosixPath(name.replace("\\", "/"))
        if path.is_absolute() or ".." in path.parts or path.suffix != ".safetensors":
            raise CheckpointError(
                f"{index.where} names {name!r}, which is not a safetensors file inside the "
                "checkpoint. Download the model again."
            )
    return names


def missing_weights(model: str, name: str, present: Collection[str]) -> Exception:
    """The error for a checkpoint that lacks the file `name`, and has the files `present`."""
    if name != SINGLE or INDEX in present:
        return FileNotFoundError(
            f"{model} lacks {name}, which its index names. Download the model again."
        )
    if any(file.endswith(".safetensors") for file in present):
        return FileNotFoundError(
            f"{model} has neither {SINGLE} nor {INDEX}. Download the whole model, in the "
            "layout that transformers saves."
        )
    for file in sorted(present):
        if file.endswith((".bin", ".pt", ".pth", ".ckpt")) and file != "training_args.bin":
            return CheckpointError(
                f"{model} has only pickled weights ({file}), which could run code when loaded. "
                "Convert them to safetensors, for example with transformers' save_pretrained."
            )
    return FileNotFoundError(f"{model} has no {SINGLE} or {INDEX}. Download the model's weights.")
