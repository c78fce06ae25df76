"""A model's architecture and its tensors' names, as plain data. A name is within its owner's."""

import re
from dataclasses import dataclass
from typing import Literal

_GATED_PARTS = "gate_proj", "up_proj", "down_proj"


@dataclass(frozen=True, slots=True)
class RopeSpec:
    """Rotary embedding settings, with every default resolved."""

    kind: Literal["default", "linear", "llama3", "yarn", "longrope", "proportional"] = "default"
    theta: float = 10000.0
    factor: float = 1.0
    original_max_len: int = 0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True
    attention_factor: float = 1.0  # multiplies cos and sin
    # Of a head, the part that turns: its first dimensions, or if proportional, its first pairs.
    share: float = 1.0
    short_factors: tuple[float, ...] = ()  # for longrope: what slows each pair down
    long_factors: tuple[float, ...] = ()  # the same, in contexts past original_max_len
    query_beta: float = 0.0  # queries grow by this, times ln(1 + position // original_max_len)


@dataclass(frozen=True, slots=True)
class NormSpec:
    name: str
    eps: float
    offset: float = 0.0  # it scales by this plus its weight


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_size: int
    scale: float  # multiplies the scores before the softmax
    rope: RopeSpec
    qkv_bias: bool = False
    out_bias: bool = False
    qk_norm_eps: float = 0.0  # above 0: each head of Q and K has a norm
    qk_norm_offset: float = 0.0  # as in `NormSpec`
    v_norm: bool = False  # each head of V has a norm as well, with no weight
    values_from_keys: bool = False  # `k_proj` gives both, before their norms
    fused: bool = False  # Q, K and V are stored as one `qkv_proj`
    gated: bool = False  # `q_proj` has a gate for each head's output, behind that head's rows
    sinks: bool = False
    name: str = "self_attn"

    @property
    def rank_counts(self) -> list[int]:
        """The numbers of ranks that can share its heads."""
        dividing = [n for n in range(1, self.num_heads + 1) if self.num_heads % n == 0]
        return [n for n in dividing if self.num_kv_heads % n == 0 or n % self.num_kv_heads == 0]


@dataclass(frozen=True, slots=True)
class LatentAttentionSpec:
    """Every head's keys and values are projections of one latent, which is all that is cached."""

    num_heads: int
    q_rank: int  # of the queries' own latent, or 0 if they have none
    rank: int
    key_size: int  # of a head, without the part that turns
    rope_size: int  # that part, whose key all heads share
    value_size: int
    scale: float
    rope: RopeSpec
    interleaved: bool  # the pairs that turn are neighbours
    bias: bool  # on the latents and the output
    norm_eps: float
    name: str = "self_attn"

    @property
    def rank_counts(self) -> list[int]:
        return [n for n in range(1, self.num_heads + 1) if self.num_heads % n == 0]


@dataclass(frozen=True, slots=True)
class DeltaNetSpec:
    """Gated DeltaNet. It keeps a state of a fixed size, and no keys or values."""

    key_heads: int
    heads: int  # of values
    head_size: int
    taps: int  # of its causal convolution
    norm_eps: float
    interleaved: bool = False  # its projections are stored fused, a key head after another
    name: str = "linear_attn"

    @property
    def rank_counts(self) -> list[int]:
        return [n for n in range(1, self.key_heads + 1) if self.key_heads % n == 0]


@dataclass(frozen=True, slots=True)
class MLPSpec:
    inner_size: int
    bias: bool = False
    name: str = "mlp"
    parts: tuple[str, str, str] = _GATED_PARTS  # gate and up may be the halves of one
    activation: Literal["silu", "gelu"] = "silu"  # GELU in its tanh form


@dataclass(frozen=True, slots=True)
class SigmoidRouting:
    """Each expert is scored alone, and a stored bias sways which are chosen."""

    groups: int
    open_groups: int  # the best ones, from which a token's experts come
    scale: float  # multiplies their weights


@dataclass(frozen=True, slots=True)
class MoESpec:
    count: int
    per_token: int
    inner_size: int
    normalize: bool = True  # the chosen experts' weights sum to 1
    swiglu_limit: float = 0.0  # above 0: GPT-OSS's clamped activation
    bias: bool = False  # of the router and of stacked experts
    names: tuple[str, ...] = ("mlp",)  # any of these; the published one is last
    router: str = "gate"
    parts: tuple[str, str, str] = _GATED_PARTS  # of experts that are stored one by one
    interleaved: bool = False  # always stacked, as [expert, in, out], with gate and up alternating
    shared: MLPSpec | None = None  # an expert for every token
    shared_gate: str = ""  # the projection whose sigmoid weighs it, if any does
    sigmoid: SigmoidRouting | None = None  # in place of the softmax


@dataclass(frozen=True, slots=True)
class CacheSpec:
    """Keys and values: of every token, or of a sliding window."""

    window: int = 0  # tokens seen, the current one included; 0 is all
    shared_from: int | None = None  # it has none of its own, and reads this earlier layer's


@dataclass(frozen=True, slots=True)
class SandwichSpec:
    """Gemma's layer: each half has a norm on its output too."""

    scaled: bool = False  # a stored scalar multiplies the residual at the layer's end
    experts: MoESpec | None = None  # with GELU, beside the MLP


@dataclass(frozen=True, slots=True)
class LayerSpec:
    name: str
    mixer_norm: NormSpec
    mixer: AttentionSpec | LatentAttentionSpec | DeltaNetSpec
    mlp_norm: NormSpec
    mlp: MLPSpec | MoESpec
    cache: CacheSpec
    sandwich: SandwichSpec | None = None  # for all layers or none


@dataclass(frozen=True, slots=True)
class FormatRule:
    """The checkpoint declares that projections whose names match `pattern` may be in `format`."""

    format: str  # a module of `quant`
    pattern: str = ""


@dataclass(frozen=True, slots=True)
class PoolingSpec:
    """How a prompt's final hidden states become its embedding."""

    mode: str = "lasttoken"  # or mean, or weightedmean, which weighs position p by p + 1
    normalize: bool = True

    @property
    def needs_all_tokens(self) -> bool:
        return self.mode != "lasttoken"


@dataclass(frozen=True, slots=True)
class ModelSpec:
    """Everything that the weights' shapes and the forward pass depend on."""

    vocab_size: int
    hidden_size: int
    max_len: int
    layers: tuple[LayerSpec, ...]
    norm: NormSpec
    tied_embeddings: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what each half of a layer adds to the residual
    logits_scale: float = 1.0
    logits_cap: float = 0.0  # above 0: logits are this times tanh(logits / this)
    layer_input_size: int = 0  # above 0: a token has an embedding of this size for each layer too
    embeddings_name: str = "model.embed_tokens"
    head_name: str = "lm_head"
    spares: tuple[str, ...] = ()  # patterns for stored tensors that cannot change an answer
    dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"
    quantization: tuple[FormatRule, ...] = ()  # the first that matches holds
    pooling: PoolingSpec | None = None  # set where the model embeds, and does not generate

    @property
    def windows(self) -> tuple[int, ...]:
        return tuple(layer.cache.window for layer in self.layers)

    @property
    def has_experts(self) -> bool:
        beside = any(layer.sandwich and layer.sandwich.experts for layer in self.layers)
        return beside or any(isinstance(layer.mlp, MoESpec) for layer in self.layers)

    @property
    def is_recurrent(self) -> bool:
        return any(isinstance(layer.mixer, DeltaNetSpec) for layer in self.layers)

    @property
    def has_latents(self) -> bool:
        return any(isinstance(layer.mixer, LatentAttentionSpec) for layer in self.layers)

    def short_context(self, max_len: int) -> int:
        """The length past which `longrope` gives a sequence other angles, or 0 if none does."""
        mixers = (layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec))
        lengths = (x.rope.original_max_len for x in mixers if x.rope.kind == "longrope")
        return next((length for length in lengths if length < max_len), 0)

    def format_of(self, name: str) -> str:
        # A multimodal file's rules name its text model in one of two ways.
        names = name, name.replace("model.", "model.language_model.", 1), f"language_model.{name}"
        for rule in self.quantization:
            if any(re.match(rule.pattern, spelling) for spelling in names):
                return rule.format
        return "plain"
