"""Downloads from the Hugging Face Hub, through its cache. Imported only for hub ids."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from tokenjet.source.files import GPTQ_CONFIG, SINGLE, missing_weights, single_names, weight_names

_SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "hf_quant_config.json",
    GPTQ_CONFIG,
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "*_Pooling/config.json",
    "*.safetensors.index.json",
)


class _NoBar(tqdm):
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})


def fetch_small_files(repo_id: str, revision: str | None, cache_dir: str | None) -> Path:
    """The snapshot's folder. The weights wait, so that a model is refused before they download."""
    return _download(repo_id, revision, _SMALL_FILES, cache_dir=cache_dir, tqdm_class=_NoBar)


def fetch_files(repo_id: str, names: Sequence[str], cache_dir: str | None) -> Path:
    return _download(repo_id, None, names, cache_dir=cache_dir, tqdm_class=_NoBar)


def fetch_weights(repo_id: str, folder: Path) -> None:
    """Download the weights that `folder` lacks, from the commit that its config came from."""
    commit = folder.name
    for single in single_names(folder):
        if absent := _absent_weights(folder, single):
            _download(repo_id, commit, absent, cache_dir=folder.parents[2])
    if absent := _absent_weights(folder):
        try:
            present = huggingface_hub.list_repo_files(repo_id, revision=commit)
        except Exception as error:
            raise _explain(repo_id, commit, error) from error
        if absent[0] in present:
            raise OSError(f"Could not download {absent[0]} of {repo_id}. Try again.")
        raise missing_weights(repo_id, absent[0], present)


def _absent_weights(folder: Path, single: str = SINGLE) -> list[str]:
    return [name for name in weight_names(folder, single) if not (folder / name).is_file()]


def _download(repo_id: str, revision: str | None, names: Sequence[str], **options: Any) -> Path:
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repo_id, revision=revision, allow_patterns=[*names], **options
            )
        )
    except Exception as error:  # each major version raises another HTTP library's errors
        raise _explain(repo_id, revision, error) from error


def _explain(repo_id: str, revision: str | None, error: Exception) -> OSError:
    if isinstance(error, errors.GatedRepoError):
        return PermissionError(
            f"{repo_id} is gated. Accept its terms on its Hugging Face page, then set HF_TOKEN "
            "or run `hf auth login`."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return FileNotFoundError(
            f"{repo_id} has no revision {revision!r}. Give a branch, a tag or a commit."
        )
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return FileNotFoundError(
            f"{repo_id} is neither a folder nor a model on the Hugging Face Hub. Check the "
            "spelling, and set HF_TOKEN if the model is private."
        )
    reason = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
    return OSError(
        f"{repo_id} is not a folder, and downloading it failed: {reason}. "
        "Check the name, the network, the free disk space and HF_HUB_OFFLINE."
    )
