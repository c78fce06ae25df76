"""Tiny random checkpoints of each family and format, and transformers' answers for them.

    model = tiny.plain(tmp_path, "qwen3", head_dim=32)    # keywords override the config
    with model.llm(dtype="float32", device="cpu") as llm:
        outputs = tiny.generate(llm, tiny.prompts(7, 40))
    assert model.errors(outputs).max() < 1e-3

They have no tokenizer and no EOS, and need neither a GPU nor a network.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from tokenjet import LLM, SamplingParams

VOCAB = 256
FP8 = torch.float8_e4m3fn
_SHARED = dict(
    vocab_size=VOCAB, hidden_size=64, intermediate_size=96, num_hidden_layers=2,
    num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=512, rms_norm_eps=1e-5,
    tie_word_embeddings=False, bos_token_id=None, eos_token_id=None, pad_token_id=None,
)  # fmt: skip
FAMILIES = {
    "llama": dict(attention_bias=True, mlp_bias=True),
    "mistral": dict(sliding_window=8),
    "qwen2": dict(
        tie_word_embeddings=True, use_sliding_window=True, sliding_window=8, max_window_layers=1),
    "qwen3": dict(head_dim=32),
    "qwen3_moe": dict(
        head_dim=32, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=32,
        norm_topk_prob=True),
    "mixtral": dict(num_local_experts=4, num_experts_per_tok=2),
    "granite": dict(
        embedding_multiplier=3, residual_multiplier=0.4, attention_multiplier=0.125,
        logits_scaling=2, tie_word_embeddings=True),
    "gpt_oss": dict(
        head_dim=32, num_local_experts=8, num_experts_per_tok=4, sliding_window=8,
        rope_parameters=dict(
            rope_type="yarn", rope_theta=150000.0, factor=4.0, truncate=False,
            original_max_position_embeddings=128)),
}  # fmt: skip
_DELTA_NET = dict(
    head_dim=32, num_hidden_layers=3, linear_num_key_heads=2, linear_num_value_heads=4,
    linear_key_head_dim=16, linear_value_head_dim=16,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
)  # fmt: skip
_WITH_SHARED = dict(
    num_experts=8, num_experts_per_tok=2, moe_intermediate_size=32,
    shared_expert_intermediate_size=48,
)  # fmt: skip
# These have a recurrent state, so their prefix hits end elsewhere.
HYBRIDS = {
    "qwen3_5_text": _DELTA_NET | dict(linear_num_value_heads=8),
    "qwen3_5_moe_text": _DELTA_NET | _WITH_SHARED | dict(shared_expert_intermediate_size=32),
    "qwen3_next": _DELTA_NET | _WITH_SHARED | dict(mlp_only_layers=[1], attention_bias=True),
}
_GEMMA = dict(
    num_hidden_layers=3, layer_types=["sliding_attention"] * 2 + ["full_attention"], head_dim=16,
    sliding_window=8, tie_word_embeddings=True, final_logit_softcapping=6.0,
)  # fmt: skip
# tests/model/test_newer_families.py covers these.
NEWER = {
    "gemma3_text": _GEMMA | dict(query_pre_attn_scalar=24, rope_parameters=dict(
        sliding_attention=dict(rope_type="default", rope_theta=100.0),
        full_attention=dict(rope_type="linear", rope_theta=500.0, factor=8.0))),
    "gemma4_text": _GEMMA | dict(
        num_key_value_heads=4, global_head_dim=32, num_global_key_value_heads=1,
        attention_k_eq_v=True, hidden_size_per_layer_input=0, vocab_size_per_layer_input=VOCAB),
    "gemma4_unified_text": _GEMMA | dict(
        global_head_dim=32, num_global_key_value_heads=1, attention_k_eq_v=True),
    "phi3": dict(sliding_window=8, intermediate_size=72, rope_parameters=dict(
        rope_type="default", rope_theta=1e4, partial_rotary_factor=0.75)),
    "ministral3": dict(head_dim=16, rope_parameters=dict(
        rope_type="yarn", rope_theta=1e4, factor=32.0, original_max_position_embeddings=16,
        mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)),
    "smollm3": dict(no_rope_layers=[1, 0], use_sliding_window=True, sliding_window=8),
}  # fmt: skip
_SIGMOID = dict(
    num_hidden_layers=3, first_k_dense_replace=1, n_routed_experts=12, num_experts_per_tok=3,
    moe_intermediate_size=32, n_group=1, topk_group=1, routed_scaling_factor=1.8,
)  # fmt: skip
_LATENT = _SIGMOID | dict(
    num_key_value_heads=4, q_lora_rank=48, kv_lora_rank=32, qk_nope_head_dim=24,
    qk_rope_head_dim=8, v_head_dim=16,
)  # fmt: skip
# tests/model/test_deepseek.py covers these.
DEEPSEEKS = {
    "deepseek_v3": _LATENT | dict(n_group=4, topk_group=2, rope_parameters=dict(
        rope_type="yarn", rope_theta=1e4, factor=32.0, original_max_position_embeddings=16,
        mscale=1.0, mscale_all_dim=1.0)),
    "glm4_moe_lite": _LATENT,
    "glm4_moe": _SIGMOID | dict(head_dim=32, attention_bias=True, use_qk_norm=True),
}  # fmt: skip
FP8_LAYOUTS = ("modelopt", "static", "dynamic", "block")
QUANTIZED = "_proj", ".w1", ".w2", ".w3", "_proj_qkv", "_proj_z", "_proj_qkvz", "_with_mqa"
# Every projection spans several blocks of 128 × 128.
FP8_SIZES = dict(hidden_size=256, intermediate_size=384, head_dim=64)


@dataclass(frozen=True)
class Tiny:
    folder: Path
    dequantized: Path  # the same weights, unquantized; for a plain model, `folder` itself

    def llm(self, **settings):
        return LLM(self.folder, skip_tokenizer_init=True, **settings)

    def load_oracle(self, dtype=torch.float32):
        """A fresh copy of the dequantized model in transformers, on the CPU."""
        return transformers.AutoModelForCausalLM.from_pretrained(
            self.dequantized,
            dtype=dtype,
            attn_implementation="eager",
            experts_implementation="eager",
        ).eval()

    @cached_property
    def oracle(self):
        return self.load_oracle()

    def errors(self, outputs):
        return errors(self.oracle, outputs)


def prompts(*lengths, seed=0):
    """Lists of random token ids."""
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(VOCAB, (length,), generator=generator).tolist() for length in lengths]


def generate(llm, token_lists, max_tokens=8, **params):
    """Greedy answers with their top logprobs. `prompt_logprobs=5` scores the prompts too."""
    defaults = dict(temperature=0, logprobs=5, ignore_eos=True)
    sampling = SamplingParams(max_tokens=max_tokens, **defaults | params)
    return llm.generate([{"prompt_token_ids": ids} for ids in token_lists], sampling, False)


def reported(outputs):
    """Every logprob in `outputs`, as one flat tensor."""
    return torch.tensor([entry.logprob for output in outputs for _, _, entry in _entries(output)])


@torch.no_grad()
def expected(oracle, outputs):
    """What a transformers model gives for each of the `reported` logprobs."""
    found = []
    for output in outputs:
        ids = torch.tensor([output.prompt_token_ids + output.outputs[0].token_ids])
        table = oracle(ids.to(oracle.device), use_cache=False).logits[0].float().log_softmax(-1)
        positions, tokens, _ = zip(*_entries(output), strict=True)
        found.append(table[torch.tensor(positions) - 1, torch.tensor(tokens)].cpu())
    return torch.cat(found)


def errors(oracle, outputs):
    return (reported(outputs) - expected(oracle, outputs)).abs()


def _entries(output):
    prompt = output.prompt_logprobs or [None] * len(output.prompt_token_ids)
    for position, top in enumerate(prompt + (output.outputs[0].logprobs or [])):
        for token, entry in (top or {}).items():
            yield position, token, entry


def random_model(family, seed=0, *, portable=False, **config):
    """A bfloat16 transformers model in which every weight, norm, bias and sink matters.

    With `portable`, a weight depends only on its name and shape, on any CPU and with any versions.
    """
    usual = (FAMILIES | HYBRIDS | NEWER | DEEPSEEKS)[family]
    values = json.loads(json.dumps(_SHARED | usual | config))  # configs edit dicts
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **values), dtype=torch.bfloat16
    )
    generator = torch.Generator().manual_seed(seed)
    learnt = "layer_scalar", "correction_bias"
    scalars = [pair for pair in model.named_buffers() if pair[0].endswith(learnt)]
    for name, parameter in sorted([*model.named_parameters(), *scalars]):
        mean, std = _distribution(name, parameter, model.config)
        noise = torch.randn(parameter.shape, generator=generator)
        if portable:  # NumPy has frozen this generator's stream
            frozen = np.random.RandomState([seed, *name.encode()])
            noise = torch.from_numpy(frozen.standard_normal(parameter.shape))
        parameter.data.copy_(mean + std * noise)
    return model.eval()


def _distribution(name, parameter, config):
    if name.endswith("A_log"):  # from heads that keep hundreds of tokens to heads that keep a few
        return -3.0, 2.0
    if "norm" in name and "linear_attn" not in name and config.model_type in HYBRIDS:
        return 0.0, 0.25  # they scale by 1 + w
    if "norm" in name and config.model_type == "gemma3_text":
        return 0.0, 0.25
    if name.endswith("q_norm.weight") and config.model_type == "gemma4_text":
        return 2 * len(parameter) ** -0.5, 0.02  # nothing else scales its attention's scores
    if "norm" in name or name.endswith(("layer_scalar", "scale")):
        return 1.0, 0.25
    if name.endswith("bias"):
        return 0.0, 0.3
    if name.endswith("sinks"):
        return 2.0, 1.0
    if "embed_tokens" in name:
        return 0.0, 2 * config.hidden_size**-0.5 if config.tie_word_embeddings else 1.0
    if config.model_type == "gpt_oss" and "experts" in name:
        # Stored [expert, in, out]. Some gates and ups must reach the clamp at 7.
        return 0.0, (3.0 if "gate_up" in name else 0.1) * parameter.shape[1] ** -0.5
    gain = 2.0 if "q_proj" in name or "lm_head" in name else 1.0
    return 0.0, gain * parameter.shape[-1] ** -0.5


def plain(folder, family="llama", *, seed=0, shard_bytes=1 << 40, **config):
    """A bfloat16 checkpoint, as transformers saves it."""
    random_model(family, seed, **config).save_pretrained(folder, max_shard_size=shard_bytes)
    return Tiny(Path(folder), Path(folder))


def read_tensors(folder):
    return {name: t.clone() for name, t in load_file(Path(folder, "model.safetensors")).items()}


def write_tensors(folder, tensors):
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, Path(folder, "model.safetensors"), {"format": "pt"})


def edit_config(folder, *removed, **added):
    path = Path(folder, "config.json")
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in removed}
    path.write_text(json.dumps(kept | added))


def twins(folder, family, seed=0, **config):
    """One plain model in two folders, for a builder to quantize, and its tensors."""
    model, twin = random_model(family, seed, **config), Tiny(Path(folder), Path(folder, "plain"))
    model.save_pretrained(twin.folder)
    model.save_pretrained(twin.dequantized)
    return twin, read_tensors(folder)


def mxfp4(folder, *, seed=0, **config):
    """GPT-OSS in its published layout. The hidden and inner sizes differ."""
    model, stored = twins(folder, "gpt_oss", seed, **config)
    real, generator = dict(stored), torch.Generator().manual_seed(seed)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in sorted(real) if ".experts." in name and name.endswith("_proj")]:
        experts, columns, rows = real[name].shape
        codes = torch.randint(16, (experts, rows, columns // 32, 32), generator=generator)
        middle = round(float(stored.pop(name).float().std().div(3).log2()))
        powers = torch.randint(middle - 2, middle + 2, codes.shape[:3], generator=generator)
        stored[f"{name}_blocks"] = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)
        stored[f"{name}_scales"] = (powers + 127).to(torch.uint8)
        values = magnitudes[codes & 7] * (1 - 2 * (codes >> 3)) * 2.0 ** powers[..., None]
        real[name] = values.flatten(2).mT.bfloat16()
    write_tensors(model.folder, stored)
    write_tensors(model.dequantized, real)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    edit_config(folder, quantization_config=dict(quant_method="mxfp4", modules_to_not_convert=kept))
    return model


def spread_scales(tensors):
    """Make q, k and v differ tenfold in size, and gate from up, without changing what they do."""
    gains = dict(q_proj=10.0, k_proj=0.1, up_proj=0.1)
    for name, tensor in tensors.items():
        part, kind = name.split(".")[-2:]
        gain = 10.0 if (part, kind) == ("down_proj", "weight") else gains.get(part, 1.0)
        tensors[name] = tensor * gain


def quantize_blocks(weight, block):
    """`weight` as FP8 with a scale for each block, and the values that those stand for."""
    rows, columns = weight.shape
    padded = F.pad(weight.float(), (0, -columns % block[1], 0, -rows % block[0]))
    scale = F.max_pool2d(padded.abs()[None], block)[0] / 448
    spread = torch.kron(scale, torch.ones(block))[:rows, :columns]
    values = (weight / spread).clamp(-448, 448).to(FP8)
    return values, scale, values.float() * spread


def fp8(folder, layout, family="llama", *, skip=(), kv_scales=None, seed=0, **config):
    """An FP8 checkpoint in one of `FP8_LAYOUTS`, whose q, k and v scales differ tenfold.

    Projections whose names end in one of `skip` stay in bfloat16. `kv_scales` is `(k, v)`.
    """
    model, real = twins(folder, family, seed, **FP8_SIZES | config)
    spread_scales(real)
    stored = dict(real)
    for name in [name.removesuffix(".weight") for name in real if name.endswith(".weight")]:
        if name.endswith(QUANTIZED) and not name.endswith(tuple(skip)):
            weight = real[f"{name}.weight"]
            block = (128, 128) if layout == "block" else tuple(weight.shape)
            stored[f"{name}.weight"], scale, real[f"{name}.weight"] = quantize_blocks(weight, block)
            if layout == "block":
                stored[f"{name}.weight_scale_inv"] = scale
                continue
            shape = (1,) if layout == "modelopt" else ()
            stored[f"{name}.weight_scale"] = scale.reshape(shape)
            if layout != "dynamic":
                largest = 4.0 if name.endswith("down_proj") else 24.0
                stored[f"{name}.input_scale"] = torch.full(shape, largest / 448)
    for name in [name for name in real if name.endswith("k_proj.weight")] if kv_scales else []:
        for part, scale in zip("kv", kv_scales, strict=True):
            owner = f"{part}_proj." if layout == "modelopt" else ""
            stored[name.replace("k_proj.weight", f"{owner}{part}_scale")] = torch.tensor(scale)
    write_tensors(model.folder, stored)
    write_tensors(model.dequantized, real)
    _declare_fp8(model.folder, layout, ["lm_head", "mlp.gate", *skip], bool(kv_scales))
    return model


def _declare_fp8(folder, layout, ignored, fp8_cache):
    if layout == "modelopt":  # config.json says nothing
        cache = "FP8" if fp8_cache else None
        declared = dict(quant_algo="FP8", kv_cache_quant_algo=cache, exclude_modules=ignored)
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": declared}))
        return
    scheme = {"static": "static", "dynamic": "dynamic", "block": "dynamic"}[layout]
    declared = dict(quant_method="fp8", activation_scheme=scheme, ignored_layers=ignored)
    blocks = dict(weight_block_size=[128, 128]) if layout == "block" else {}
    edit_config(folder, quantization_config=declared | blocks)


def weight_only_fp8(folder, family="llama", **config):
    """FP8 weights in blocks, declared for unquantized activations."""
    model = fp8(folder, "block", family, **config)
    weights = dict(type="float", num_bits=8, strategy="block", block_structure=[128, 128])
    groups = dict(group_0=dict(targets=["Linear"], weights=weights))
    declared = dict(quant_method="compressed-tensors", config_groups=groups)
    edit_config(folder, quantization_config=declared)
    return model
