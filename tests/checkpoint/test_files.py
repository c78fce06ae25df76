"""Checkpoints load from any arrangement of files, and damaged ones are refused by name."""

import json
import os
import re
import shutil

import pytest
import torch
from safetensors.torch import load, save_file

from tests import tiny
from tokenjet.checkpoint import files, loader
from tokenjet.core.errors import CheckpointError
from tokenjet.core.settings import EngineSettings
from tokenjet.source import source_of

CPU = dict(device="cpu", dtype="float32")
EMBEDDINGS = "model.embed_tokens.weight"


def largest_error(model):
    with model.llm(**CPU) as llm:
        return model.errors(tiny.generate(llm, tiny.prompts(20), 2, prompt_logprobs=5)).max()


def refusal(model, kind=CheckpointError):
    with pytest.raises(kind) as caught:
        model.llm(**CPU)
    return str(caught.value)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.plain(tmp_path_factory.mktemp("llama")).folder


@pytest.fixture
def llama(original, tmp_path):
    shutil.copytree(original, tmp_path, dirs_exist_ok=True)
    return tiny.Tiny(tmp_path, tmp_path)


@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss"])
def test_shards_match(tmp_path, family):
    model = tiny.plain(tmp_path, family, shard_bytes=40_000)
    assert len(list(tmp_path.glob("*.safetensors"))) > 3
    assert largest_error(model) < 1e-3


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gpt_oss", "mxfp4"])
def test_tensors_larger_than_the_read_buffer_match(tmp_path, monkeypatch, family):
    monkeypatch.setattr(loader, "_CHUNK_BYTES", 1000)
    model = tiny.mxfp4(tmp_path) if family == "mxfp4" else tiny.plain(tmp_path, family)
    assert largest_error(model) < 1e-3


@pytest.mark.parametrize("buffer_bytes", [40, 100, 1000])
def test_small_tensors_keep_their_order_across_files_types_and_sizes(
    original, tmp_path, monkeypatch, buffer_bytes
):
    monkeypatch.setattr(loader, "_CHUNK_BYTES", buffer_bytes)
    tensors = {str(i): torch.randn(3 if i in (7, 8) else 4, 3) for i in range(24)}
    tensors |= {name: tensors[name].half() for name in ("3", "4", "5")}
    paths = [tmp_path / "a.safetensors", tmp_path / "b.safetensors"]
    for path, names in zip(paths, ([*tensors][:13], [*tensors][13:]), strict=True):
        save_file({name: tensors[name] for name in names}, path)
    expected = torch.cat([*tensors.values()])
    out, source = torch.zeros_like(expected), source_of(EngineSettings(model=str(original)))
    with loader.Loader(source, out.dtype, out.device, tensors=paths) as reader:
        reader.copy_all([reader.find(name) for name in tensors], out)
    assert out.equal(expected)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
def test_experts_saved_as_one_tensor_match(tmp_path, family):
    tiny.random_model(family).save_pretrained(tmp_path, save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in tiny.read_tensors(tmp_path)
    assert largest_error(tiny.Tiny(tmp_path, tmp_path)) < 1e-3


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_any_stored_precision_matches_and_spare_tensors_are_ignored(llama, dtype):
    tensors = {name: t.to(dtype) for name, t in tiny.read_tensors(llama.folder).items()}
    names = "model.layers.0.self_attn.rotary_emb.inv_freq", "mtp.fc.weight", "model.visual.0.bias"
    spare = {name: torch.ones(8) for name in names}
    tiny.write_tensors(llama.folder, tensors | spare)
    assert largest_error(llama) < 1e-3


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (dict(num_hidden_layers=1), r"model\.layers\.1\.input_layernorm\.weight, .* and 13 more"),
        (dict(attention_bias=False), r"self_attn\.k_proj\.bias"),
        (dict(mlp_bias=False), r"mlp\.down_proj\.bias"),
    ],
)
def test_tensors_that_the_config_leaves_out_are_refused(llama, config, named):
    tiny.edit_config(llama.folder, **config)
    assert re.search(named, refusal(llama))


@pytest.mark.parametrize(
    "name",
    [
        "lm_head.bias",
        "model.norm.bias",
        "model.layers.0.self_attn.q_norm.weight",
        "model.layers.0.mlp.up_proj.weight_scale",
        "model.layers.0.mlp.up_proj.weight_zero_point",
    ],
)
def test_a_tensor_that_nothing_uses_is_refused(llama, name):
    tiny.write_tensors(llama.folder, tiny.read_tensors(llama.folder) | {name: torch.ones(1)})
    assert f"holds {name}," in refusal(llama)


def test_two_shards_may_not_disagree_on_a_tensor(tmp_path):
    model = tiny.plain(tmp_path, shard_bytes=40_000)
    for value, shard in enumerate(sorted(tmp_path.glob("*.safetensors"))[:2]):
        save_file(
            load(shard.read_bytes()) | {"model.norm.weight": torch.full((64,), value + 1.0)}, shard
        )
    assert "different values of model.norm.weight" in refusal(model)


def test_a_base_model_loads_if_its_head_is_tied(tmp_path):
    tiny.random_model("qwen2").model.save_pretrained(tmp_path)
    assert "embed_tokens.weight" in tiny.read_tensors(tmp_path)
    assert largest_error(model := tiny.Tiny(tmp_path, tmp_path)) < 1e-3
    tiny.edit_config(tmp_path, tie_word_embeddings=False)
    assert "no tensor lm_head.weight" in refusal(model)


@pytest.mark.parametrize("stored", ["both", "only the head", "a head that was trained apart"])
def test_a_tied_config_reads_its_head_as_transformers_does(tmp_path, monkeypatch, stored):
    monkeypatch.setattr(files, "_CHUNK_BYTES", 1000)
    model = tiny.plain(tmp_path, "qwen2", vocab_size=300)
    tensors = tiny.read_tensors(tmp_path)
    head = tensors.pop(EMBEDDINGS) if stored == "only the head" else tensors[EMBEDDINGS].clone()
    if "apart" in stored:
        head[-1] *= 4
    tiny.write_tensors(tmp_path, tensors | {"lm_head.weight": head})
    assert largest_error(model) < 1e-3


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama", "lm_head.weight"),
        ("llama", "model.layers.1.mlp.up_proj.bias"),
        ("qwen2", EMBEDDINGS),
        ("qwen3", "model.layers.1.self_attn.k_norm.weight"),
        ("qwen3_moe", "model.layers.1.mlp.experts.7.down_proj.weight"),
        ("mixtral", "model.layers.0.block_sparse_moe.gate.weight"),
        ("gpt_oss", "model.layers.0.self_attn.sinks"),
        ("gpt_oss", "model.layers.1.mlp.experts.down_proj"),
        ("mxfp4", "model.layers.0.mlp.experts.down_proj_blocks"),
        ("mxfp4", "model.layers.0.mlp.experts.gate_up_proj_scales"),
    ],
)
def test_a_missing_or_misshapen_tensor_is_named(tmp_path, family, name):
    model = tiny.mxfp4(tmp_path) if family == "mxfp4" else tiny.plain(tmp_path, family)
    tensors = tiny.read_tensors(tmp_path)
    whole = tensors.pop(name)
    tiny.write_tensors(tmp_path, tensors)
    assert f"no tensor {name}," in refusal(model)
    tiny.write_tensors(tmp_path, tensors | {name: whole[1:]})
    message = refusal(model)
    assert name in message
    assert str(list(whole.shape)) in message and str(list(whole[1:].shape)) in message


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float8_e5m2])
def test_an_unsupported_stored_type_is_named(llama, dtype):
    tensors, name = tiny.read_tensors(llama.folder), "model.layers.0.mlp.down_proj.weight"
    tiny.write_tensors(llama.folder, tensors | {name: tensors[name].to(dtype)})
    assert re.search(f"{name} is stored as (I8|U8|F8_E5M2)", refusal(llama))


def test_a_missing_shard_is_named(tmp_path):
    model = tiny.plain(tmp_path, shard_bytes=40_000)
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    assert shard.name in refusal(model, OSError)


@pytest.mark.parametrize("kept_bytes", [0, 5, 100, 50_000, -1])
def test_a_cut_off_file_is_named(llama, kept_bytes):
    path = llama.folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept_bytes])
    assert f"{path} is cut off" in refusal(llama)


def test_a_file_that_is_cut_off_after_it_was_listed_is_refused(tmp_path):
    path, values = tmp_path / "one.safetensors", torch.randn(5, 3)
    save_file({"values": values}, path)
    stored = files.TensorFiles([path]).find("values")
    assert stored.read().equal(values)
    assert stored.read(range(1, 4), torch.empty(100, dtype=torch.uint8)).equal(values[1:4])
    os.truncate(path, path.stat().st_size - 1)
    with pytest.raises(CheckpointError, match="is cut off inside values"):
        stored.read()
    with pytest.raises(CheckpointError, match="is cut off inside values"):
        files.read_together([stored, stored], torch.empty(200, dtype=torch.uint8))


@pytest.mark.parametrize(
    ("content", "advice"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>Sign in</title>", "not a safetensors file"),
        (bytes(4096), "damaged header"),
    ],
    ids=["LFS pointer", "web page", "zeros"],
)
def test_a_file_that_holds_no_weights_is_named(llama, content, advice):
    (llama.folder / "model.safetensors").write_bytes(content)
    message = refusal(llama)
    assert "model.safetensors" in message and advice in message


@pytest.mark.parametrize(
    "damage", [dict(data_offsets=[0, 8]), dict(data_offsets=[8, 0]), dict(shape=None)]
)
def test_a_header_that_contradicts_itself_is_refused(llama, damage):
    path = llama.folder / "model.safetensors"
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:end])
    header[EMBEDDINGS] |= damage
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + content[end:])
    assert str(path) in refusal(llama)
