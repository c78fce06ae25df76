"""One file a family: its config to a `ModelSpec`. A module here joins by defining `FAMILY`."""

import importlib
import pkgutil
from collections.abc import Iterable

from tokenjet.core.fields import Fields
from tokenjet.families.standard import Family

# What a multimodal config says for its text model too.
_OUTER_KEYS = (
    "dtype", "torch_dtype", "eos_token_id", "quantization", "quantization_config",
    "compression_config",
)  # fmt: skip


def find_family(config: Fields) -> tuple[Family, Fields]:
    """The family, and the config of the text model, with that family's defaults filled in."""
    modules = (f"{__name__}.{module.name}" for module in pkgutil.iter_modules(__path__))
    families = [m.FAMILY for m in map(importlib.import_module, modules) if hasattr(m, "FAMILY")]
    by_type: dict[str, Family] = {name: f for f in families for name in (*f.classes, *f.wrappers)}
    classes = {f"{c}ForCausalLM": name for f in families for name, c in f.classes.items()}
    classes |= {f"{c}ForConditionalGeneration": n for f in families for n, c in f.wrappers.items()}

    names = config.items("architectures", str)
    stems = {name: name.removesuffix("Model").removesuffix("Text") for name in names}
    spellings = [(name, f"{stem}ForCausalLM") for name, stem in stems.items()]
    named = [classes[name] for both in spellings for name in both if name in classes]
    if names and not named:
        raise config.unsupported(f"the architecture {names[0]}", _one_of(classes))
    model_type = config.text("model_type", named[0] if named else None)
    if model_type in by_type and model_type in by_type[model_type].wrappers:
        config = _text_config(config)
        model_type = config.text("model_type", model_type)
    if model_type not in by_type:
        raise config.unsupported(f"the model type {model_type!r}", _one_of(by_type))
    family = by_type[model_type]
    return family, Fields(config.where, {**family.defaults, **config.values})


def _one_of(names: Iterable[str]) -> str:
    return f"Use one of: {', '.join(names)}."


def _text_config(outer: Fields) -> Fields:
    if not (text := outer.section("text_config")).values:  # a tool that drops the towers lifts it
        return outer
    shared = {key: outer.get(key) for key in _OUTER_KEYS if outer.get(key) is not None}
    if outer.flag("tie_word_embeddings"):
        shared["tie_word_embeddings"] = True
    return Fields(text.where, {**text.values, **shared})
