"""Which files of a checkpoint hold its weights."""

from collections.abc import Collection
from pathlib import Path, PurePosixPath

from tokenjet.core.errors import CheckpointError
from tokenjet.source.fields import read_fields

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"


def weight_names(folder: Path) -> list[str]:
    """The single file if it is there (transformers prefers it too), else the index's shards."""
    if (folder / SINGLE).is_file() or not (folder / INDEX).is_file():
        return [SINGLE]
    index = read_fields(folder / INDEX)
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
            f"{model} lacks {name}, which {INDEX} names. Download the model again."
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
