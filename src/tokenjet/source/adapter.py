"""A LoRA adapter as peft saves it: where it is, and what its config says."""

import math
import os
import re
from dataclasses import dataclass
from pathlib import Path

from tokenjet.core.errors import CheckpointError
from tokenjet.core.fields import Fields
from tokenjet.source.files import read_fields

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

# Each makes peft compute something other than x · Aᵀ · Bᵀ beside a linear layer.
_REFUSED = """
    use_dora modules_to_save lora_bias trainable_token_indices layer_replication
    alora_invocation_tokens use_qalora use_bdlora arrow_config kasa_config
"""
# The others, such as PiSSA and LoftQ, are trained against base weights that they have changed.
_STARTS = True, False, "gaussian", "eva", "orthogonal", "mica", "nora"
_MERGE = "Merge the adapter into its model, with peft's merge_and_unload, and serve that."
MERGE_OR_RETRAIN = (
    f"{_MERGE} Or train one on attention alone: "
    r'target_modules=r".*attn\.(?!kv_b)\w*proj\w*".'
)


@dataclass(frozen=True, slots=True)
class AdapterSource:
    weights: Path
    config: Fields

    def rank(self, module: str) -> int:
        fields, key = self._find(module, "rank_pattern", "r")
        return fields.integer(key, _default(fields, key))

    def scale(self, module: str) -> float:
        (fields, key), rank = self._find(module, "alpha_pattern", "lora_alpha"), self.rank(module)
        divisor = math.sqrt(rank) if self.config.flag("use_rslora") else rank
        return fields.number(key, _default(fields, key), zero=True) / divisor

    def _find(self, module: str, exceptions: str, usual: str) -> tuple[Fields, str]:
        """As in peft, the first pattern counts that matches the name's end, from a dot on."""
        patterns = self.config.section(exceptions)
        try:
            matches = (key for key in patterns.values if re.match(rf"(.*\.)?({key})$", module))
            return next(((patterns, key) for key in matches), (self.config, usual))
        except re.error as error:
            expected = f"keyed by regular expressions ({error})"
            raise self.config.invalid(exceptions, expected) from None


def _default(fields: Fields, key: str) -> int | None:
    """peft takes 8 for a rank or an alpha that is left out, and fails on a null."""
    return None if key in fields.values else 8


def open_adapter(path: str, download_dir: str | None) -> AdapterSource:
    """Read a folder or a hub id. Raises `CheckpointError`, or `OSError` for what is missing."""
    folder = Path(os.path.expanduser(path))
    if not folder.exists() and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", path):
        from tokenjet.source.hub import fetch_files

        folder = fetch_files(path, (CONFIG, WEIGHTS), download_dir)
    if not (folder / CONFIG).is_file():
        raise FileNotFoundError(
            f"{path} is not a folder with {CONFIG}. Give the one that peft's save_pretrained wrote."
        )
    config = read_fields(folder / CONFIG)
    if (kind := config.text("peft_type", "LORA")) != "LORA":
        raise config.unsupported(f"peft_type={kind!r}", _MERGE)
    for key in _REFUSED.split():
        if config.get(key):
            raise config.unsupported(key, _MERGE)
    if parameters := sorted(config.items("target_parameters", str)):
        what = (
            f"target_parameters={parameters}, LoRA on routed experts or routers, which peft adds "
            'for "all-linear" and for a plain "down_proj",'
        )
        raise config.unsupported(what, MERGE_OR_RETRAIN)
    if (start := config.get("init_lora_weights", True)) not in _STARTS:
        raise config.unsupported(f"init_lora_weights={start!r}", _MERGE)
    if not (folder / WEIGHTS).is_file():
        raise CheckpointError(
            f"{path} has no {WEIGHTS}. Save the adapter as safetensors: a pickled "
            "adapter_model.bin could run code when loaded."
        )
    return AdapterSource(folder / WEIGHTS, config)


def stamp(path: str) -> tuple[tuple[int, int, int], ...] | None:
    """Changes when the adapter is saved again. None where it is not a folder here."""
    try:
        found = [Path(os.path.expanduser(path), name).stat() for name in (CONFIG, WEIGHTS)]
    except (OSError, ValueError):
        return None
    return tuple((file.st_ino, file.st_size, file.st_mtime_ns) for file in found)
