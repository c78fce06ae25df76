"""How a model turns hidden states into an embedding, from its sentence-transformers files."""

import json
from dataclasses import replace
from pathlib import Path, PurePosixPath

from tokenjet.core.errors import CheckpointError
from tokenjet.core.fields import Fields
from tokenjet.core.spec import ModelSpec, PoolingSpec
from tokenjet.source.files import read_fields, read_text

_MODES = ("lasttoken", "mean", "weightedmean")
# Before version 6, each mode had a flag.
_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}


def for_runner(spec: ModelSpec, folder: Path, runner: str) -> ModelSpec:
    """The model as the setting `runner` uses it. "auto" pools where its files say how."""
    modules = [] if runner == "generate" else _read_modules(folder / "modules.json")
    poolings = [module for module in modules if _kind(module) == "Pooling"]
    if runner != "pooling" and not poolings:
        return spec
    for module in modules:
        if _kind(module) not in ("Transformer", "Pooling", "Normalize"):
            remedy = "Use a model with only Transformer, Pooling and Normalize modules."
            raise module.unsupported(f"the module {_kind(module)!r}", remedy)
    _check_transformer(folder)
    pooling = PoolingSpec()
    if poolings:
        normalizes = any(_kind(module) == "Normalize" for module in modules)
        pooling = PoolingSpec(_read_mode(folder, poolings[0]), normalizes)
    # Many such checkpoints have no head, and its logits serve only to notice an overflow.
    return replace(spec, pooling=pooling, tied_embeddings=True)


def _read_modules(path: Path) -> list[Fields]:
    try:
        modules = json.loads(read_text(path)) if path.exists() else []
    except (json.JSONDecodeError, RecursionError):
        modules = None
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise CheckpointError(f"{path} must hold a JSON list of objects. Download the model again.")
    return [Fields(str(path), module) for module in modules]


def _kind(module: Fields) -> str:
    return module.text("type").rpartition(".")[2]


def _check_transformer(folder: Path) -> None:
    config = read_fields(folder / "config.json")
    if not config.flag("is_causal", True) or config.flag("use_bidirectional_attention"):
        raise config.unsupported("bidirectional attention", "Use a causal embedding model.")
    config = read_fields(folder / "sentence_bert_config.json")
    if config.flag("do_lower_case"):
        raise config.unsupported("do_lower_case", "Set it to false, and send lower-case text.")
    if config.section("modality_config").get("message"):
        raise config.unsupported(
            "embedding through the chat template",
            "Remove message from modality_config, and apply the template to each text yourself.",
        )
    config = read_fields(folder / "config_sentence_transformers.json")
    if prompt := config.section("prompts").get(config.text("default_prompt_name", "")):
        raise config.unsupported(
            f"the default prompt {prompt!r}",
            "Set default_prompt_name to null, and put that prompt before each text yourself.",
        )


def _read_mode(folder: Path, module: Fields) -> str:
    inner = PurePosixPath(module.text("path"))
    if inner.is_absolute() or ".." in inner.parts or not (folder / inner / "config.json").is_file():
        raise module.invalid("path", "a folder of the model that has a config.json")
    config = read_fields(folder / inner / "config.json")
    flagged = [mode for flag, mode in _FLAGS.items() if config.flag(f"pooling_mode_{flag}")]
    modes = config.items("pooling_mode", str) or flagged or ["mean"]
    if len(modes) > 1 or modes[0] not in _MODES:
        remedy = f"Use a model that pools by one of {', '.join(_MODES)}."
        raise config.unsupported(f"pooling by {' and '.join(modes)}", remedy)
    return modes[0]
