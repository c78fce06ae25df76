"""Checkpoints in 4 and 8 bits. compressed-tensors quantizes them, and says what they stand for.

It also writes its own formats. The others are packed here, a word at a time, as their makers do.
"""

import json

import compressed_tensors as library
import torch
from compressed_tensors import quantization
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization.lifecycle.forward import dequantize, quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from tests import tiny

PROJECTIONS = (*tiny.QUANTIZED, "_proj_a", "_proj_b", "_proj_ba")


def integers(bits=4, group=128, symmetric=True):
    sizes = dict(strategy="group", group_size=group) if group > 0 else dict(strategy="channel")
    return quantization.QuantizationArgs(num_bits=bits, symmetric=symmetric, **sizes)


def calibrate(weight, args):
    """The scales and zeros that llm-compressor's min-max observer gives."""
    groups = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
    found = {}
    if args.strategy == "tensor_group":
        found["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    overall = found.get("weight_global_scale")
    scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), args, overall)
    return found | {"weight_scale": scale.half().float(), "weight_zero_point": zero}


def _build(folder, family, config, convert, declared):
    """`convert(name, weight)` gives a projection's stored tensors and its real weight, or None."""
    model, stored = tiny.twins(folder, family, **config)
    real = dict(stored)
    for key in sorted(real):
        name = key.removesuffix(".weight")
        quantized = name.endswith(PROJECTIONS) and key != name
        if quantized and (found := convert(name, real[key].float())):
            del stored[key]
            stored = {f"{name}.{part}": tensor for part, tensor in found[0].items()} | stored
            real[key] = found[1]
    tiny.write_tensors(model.folder, stored)
    tiny.write_tensors(model.dequantized, real)
    tiny.edit_config(folder, quantization_config=declared)
    return model


def _compress(weight, scheme):
    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    stored = compressor.compress({"weight": weight} | calibrate(weight, scheme.weights), scheme)
    if "weight_global_scale" not in stored:
        return stored, compressor.decompress(stored, scheme)["weight"]
    # Its own answer is rounded to bfloat16, so take only the codes' values from it.
    ones = {key: torch.ones_like(stored[key]) for key in ("weight_scale", "weight_global_scale")}
    values = compressor.decompress(stored | ones, scheme)["weight"].float()
    scales = stored["weight_scale"].float() / stored["weight_global_scale"]
    return stored, values * scales.repeat_interleave(16, 1)


def _scheme(preset, target="Linear", **changes):
    scheme = quantization.preset_name_to_scheme(preset, [target])
    scheme.weights = scheme.weights.model_copy(update=changes)
    layouts = {"NVFP4": "nvfp4-pack", "W8A8": "int", "FP8": "float"}
    layout = next((v for k, v in layouts.items() if preset.startswith(k)), "pack")
    scheme.format = library.CompressionFormat(f"{layout}-quantized").value
    return scheme


def w4a16(weight, group):
    return _compress(weight, _scheme("W4A16", group_size=group))


def compressed(folder, presets, family="llama", group=None, **config):
    """`presets` is one, or one for each word that a projection's name may hold."""
    presets = {"": presets} if isinstance(presets, str) else presets
    changes = {"group_size": group} if group else {}
    schemes = {word: _scheme(name, f"re:.*{word}", **changes) for word, name in presets.items()}
    for scheme in schemes.values():
        if scheme.weights.type == "float" and scheme.weights.num_bits == 8:
            scheme.input_activations = None

    def convert(name, weight):
        scheme = next((scheme for word, scheme in schemes.items() if word in name), None)
        return scheme and _compress(weight, scheme)

    groups = {f"group_{word}": json.loads(s.model_dump_json()) for word, s in schemes.items()}
    declared = {"quant_method": "compressed-tensors", "config_groups": groups}
    return _build(folder, family, config, convert, declared)


def modelopt(folder, family="llama", only=None, **config):
    """NVFP4. With `only`, a mixed file that has it in just these blocks."""

    def convert(name, weight):
        if only and not name.startswith(only):
            return None
        stored, real = _compress(weight, _scheme("NVFP4"))
        overall = 1 / stored["weight_global_scale"].reshape(())
        scales = dict(weight_scale=stored["weight_scale"], weight_scale_2=overall)
        return dict(weight=stored["weight_packed"], input_scale=torch.tensor(0.1), **scales), real

    declared = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION" if only else "NVFP4"}
    declared["quantized_layers"] = {name: {"quant_algo": "NVFP4"} for name in only or ()}
    return _build(folder, family, config, convert, declared)


def _unsigned(weight, args):
    """Codes `[in, out]`, scales and zeros `[groups, out]`, and the real weight."""
    scale, zero = calibrate(weight, args).values()
    codes, middle = quantize(weight, scale, zero, args, dtype=torch.int8), 2**args.num_bits // 2
    real = dequantize(codes, scale, zero, args)
    return codes.t().long() + middle, scale.t().half(), zero.t().long() + middle, real


def _words(fields, bits, order=None):
    """Pack along the last dimension: place i of a word takes field `order[i]`."""
    order = order or range(32 // bits)
    return sum(fields[:, field :: len(order)] << bits * i for i, field in enumerate(order))


def awq(folder, family="llama", group=128, **config):
    def convert(name, weight):
        codes, scales, zeros, real = _unsigned(weight, integers(4, group, symmetric=False))
        qweight, qzeros = (_words(t, 4, (0, 2, 4, 6, 1, 3, 5, 7)).int() for t in (codes, zeros))
        return dict(qweight=qweight, qzeros=qzeros, scales=scales), real

    declared = dict(quant_method="awq", bits=4, group_size=group, version="gemm", zero_point=True)
    return _build(folder, family, config, convert, declared)


def gptq(
    folder,
    family="llama",
    bits=4,
    group=128,
    sym=True,
    desc_act=False,
    version=1,
    wide=(),
    **config,
):
    """The projections whose names end with one of `wide` have 8 bits, in groups of 32."""

    def convert(name, weight):
        own_bits, size = (8, 32) if name.endswith(wide) else (bits, group)
        # Projections that share their input share its order, unless desc_act is "each".
        seed = sum((name if desc_act == "each" else name.rpartition(".")[0]).encode())
        order = torch.randperm(weight.shape[1], generator=torch.Generator().manual_seed(seed))
        order = order if desc_act else order.sort().values
        short = -len(order) % size if size > 0 else 0
        padded = torch.nn.functional.pad(weight[:, order], (0, short))
        codes, scales, zeros, real = _unsigned(padded, integers(own_bits, size, sym))
        place = order.argsort()
        offset = _words(torch.ones_like(zeros), own_bits) * (version == 1)
        stored = dict(
            qweight=_words(codes[place].t(), own_bits).t().int(),
            qzeros=(_words(zeros, own_bits) - offset).int(),
            scales=scales,
            g_idx=(place // size if size > 0 else place * 0).int(),
        )
        stored["bias"] = torch.zeros(len(weight))  # AutoGPTQ's, where the model has none
        return stored, real[:, place]

    declared = dict(quant_method="gptq", bits=bits, group_size=group, sym=sym)
    declared |= dict(desc_act=bool(desc_act), checkpoint_format="gptq" + "_v2" * (version == 2))
    return _build(folder, family, config, convert, declared)
