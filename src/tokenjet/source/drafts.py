"""Open the drafter that `speculative_config` names, and refuse one that does not fit its target."""

from dataclasses import dataclass

from tokenjet.core.errors import SettingError
from tokenjet.core.fields import Fields
from tokenjet.core.settings import EngineSettings
from tokenjet.core.spec import AttentionSpec, ModelSpec
from tokenjet.core.speculative import SpeculativeConfig
from tokenjet.families import llama
from tokenjet.source.files import read_fields
from tokenjet.source.model import ModelSource, find_folder, open_model


@dataclass(frozen=True, slots=True)
class HeadSpec:
    """What an EAGLE-3 head has beyond one layer of Llama's."""

    taps: tuple[int, ...]  # it reads the residuals that enter these layers of the target
    vocab_size: int  # of its own logits
    norm_before_residual: bool
    norm_before_fc: bool
    fc_norm: bool  # each tap has a norm of its own
    norm_output: bool  # its next features are taken after its last norm


@dataclass(frozen=True, slots=True)
class DraftSource:
    config: SpeculativeConfig
    model: ModelSource | None = None
    head: HeadSpec | None = None


def open_drafter(
    settings: EngineSettings, target: ModelSource, offer_own_head: bool = False
) -> DraftSource | None:
    if settings.speculative_config is None:
        own = offer_own_head and target.spec.pooling is None and _suits_a_head(settings)
        return DraftSource(SpeculativeConfig.of({"method": "mtp"}), target) if own else None
    config = SpeculativeConfig.of(settings.speculative_config)
    if not config.num_speculative_tokens:
        return None
    if target.spec.pooling is not None:
        raise SettingError(f"{target.name} embeds, so leave speculative_config out.")
    if config.method == "mtp":
        return DraftSource(config, target)
    if config.model is None:
        return DraftSource(config)
    name, cache = config.model, settings.download_dir
    folder, from_hub = find_folder(name, config.revision, cache)
    fields, head = read_fields(folder / "config.json"), None
    if config.method == "eagle3" or _is_head(fields):
        spec, head = _read_head(name, fields, target)
        model = ModelSource(name, folder, spec, (), {}, from_hub)
    else:
        model = open_model(name, config.revision, cache)
        shares = any(layer.cache.shared_from is not None for layer in model.spec.layers)
        if shares or not all(isinstance(x.mixer, AttentionSpec) for x in model.spec.layers):
            raise SettingError(
                f"{name} cannot draft: that takes plain attention with a cache in every layer. "
                "Use another draft model, or the method ngram."
            )
        if model.spec.layer_input_size:
            raise SettingError(
                f"{name} cannot draft: it has an embedding for each layer. Use another draft "
                "model, or the method ngram."
            )
    _check_fit(name, "vocabulary", model.spec.vocab_size, target.name, target.spec.vocab_size)
    return DraftSource(config, model, head)


def _suits_a_head(settings: EngineSettings) -> bool:
    """Each rank would hold all of it, and it follows neither adapters nor new weights."""
    changes = settings.enable_lora or settings.enable_sleep_mode
    plain = not (changes or settings.enforce_eager or settings.batch_invariant)
    return plain and settings.tensor_parallel_size == 1


def _is_head(config: Fields) -> bool:
    return any(config.get(key) for key in ("draft_vocab_size", "transformer_layer_config"))


def _check_fit(name: str, what: str, size: int, target: str, target_size: int) -> None:
    if size != target_size:
        raise SettingError(
            f"The drafter {name} is for a {what} of {size:,}, but {target} has {target_size:,}. "
            "Use a drafter that was made for this model."
        )


def _read_head(name: str, config: Fields, target: ModelSource) -> tuple[ModelSpec, HeadSpec]:
    """In the original layout, or in the speculators one, which nests the layer's config."""
    if (kind := config.text("speculators_model_type", "eagle3")) != "eagle3":
        raise config.unsupported(f"the speculator {kind!r}", "Use an EAGLE-3 head.")
    nested = config.section("transformer_layer_config")
    layer = nested if nested.values else config
    spec = llama.read(Fields(layer.where, {**llama.DEFAULTS, **layer.values}))
    if len(spec.layers) != 1:
        raise SettingError(
            f"{name} has {len(spec.layers)} layers, but an EAGLE-3 head has one. For a whole "
            'model, set speculative_config\'s method to "draft_model".'
        )
    width = config.integer("target_hidden_size", spec.hidden_size)
    _check_fit(name, "hidden size", width, target.name, target.spec.hidden_size)
    count, key = len(target.spec.layers), "eagle_aux_hidden_state_layer_ids"
    options = config.section("eagle_config")
    if not options.flag("use_aux_hidden_state", True):
        raise options.unsupported("use_aux_hidden_state=false", "Use another EAGLE-3 head.")
    taps = config.items(key, int) or options.items(key, int) or [2, count // 2, count - 3]
    if not all(0 <= tap < count for tap in taps):
        raise SettingError(
            f"The drafter {name} reads layers {taps}, but {target.name} has {count}. Use a "
            "drafter that was made for this model."
        )
    return spec, HeadSpec(
        taps=tuple(taps),
        vocab_size=config.integer("draft_vocab_size", spec.vocab_size),
        norm_before_residual=config.flag("norm_before_residual", bool(nested.values)),
        norm_before_fc=config.flag("norm_before_fc", options.flag("norm_before_fc")),
        fc_norm=config.flag("fc_norm"),
        norm_output=config.flag("norm_output"),
    )
