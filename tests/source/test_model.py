"""Opening a folder: its generation defaults, its weight files, and what may be wrong with it."""

import copy

import pytest

from tokenjet.core.errors import CheckpointError
from tokenjet.core.params import SamplingParams
from tokenjet.source import open_model

INDEX = "model.safetensors.index.json"


def test_end_tokens_come_from_both_configs(open_config):
    generation = {"generation_config.json": {"eos_token_id": [17, 2, 100]}}
    assert open_config(generation, eos_token_id=2, vocab_size=100).eos_token_ids == (2, 17)


def test_sampling_defaults_use_the_names_of_sampling_params(open_config):
    settings = {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "repetition_penalty": 1.1}
    generation = settings | {"max_new_tokens": 9, "min_p": None, "do_sample": True}
    source = open_config({"generation_config.json": generation})
    assert SamplingParams(**source.sampling_defaults) == SamplingParams(**settings, max_tokens=9)
    assert copy.deepcopy(source) == source
    with pytest.raises(CheckpointError, match=r"generation_config\.json: top_p is 95"):
        open_config({"generation_config.json": {"top_p": 95}})


def test_only_the_shards_that_the_index_names_are_weights(open_config, tmp_path):
    shards = {"x": "b.safetensors", "y": "a.safetensors", "z": "b.safetensors"}
    source = open_config({INDEX: {"weight_map": shards}})
    for name in ("a.safetensors", "consolidated.safetensors", "pytorch_model.bin"):
        (tmp_path / name).touch()
    with pytest.raises(FileNotFoundError, match=r"lacks b\.safetensors"):
        source.weight_files()
    (tmp_path / "b.safetensors").touch()
    assert source.weight_files() == (tmp_path / "a.safetensors", tmp_path / "b.safetensors")


@pytest.mark.parametrize("listed", [True, False])
def test_an_index_counts_beside_a_single_file_only_if_it_lists_it(open_config, tmp_path, listed):
    names = ["model.safetensors", "model_mtp.safetensors"]
    shards = dict(x=names[0] if listed else "stale.safetensors", y=names[1])
    source = open_config({INDEX: {"weight_map": shards}})
    for name in names:
        (tmp_path / name).touch()
    assert [path.name for path in source.weight_files()] == names[: 1 + listed]


@pytest.mark.parametrize("name", ["../a.safetensors", "/a.safetensors", "a.bin"])
def test_an_index_cannot_name_other_files(open_config, name):
    with pytest.raises(CheckpointError, match="not a safetensors file inside"):
        open_config({INDEX: {"weight_map": {"x": name}}}).weight_files()


def test_pickled_weights_are_refused(open_config, tmp_path):
    source = open_config()
    with pytest.raises(FileNotFoundError, match=r"model\.safetensors"):
        source.weight_files()
    (tmp_path / "pytorch_model.bin").touch()
    with pytest.raises(CheckpointError, match=r"pickled weights \(pytorch_model\.bin"):
        source.weight_files()
    (tmp_path / "model.safetensors").touch()
    assert source.weight_files() == (tmp_path / "model.safetensors",)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(open_config, tmp_path, encoding):
    source, path = open_config(), tmp_path / "config.json"
    path.write_text(path.read_text().replace(",", ",\r\n"), encoding=encoding)
    assert open_model(tmp_path) == source


@pytest.mark.parametrize(
    ("name", "data", "told"),
    [
        ("config.json", b'{"model_type": "lla', "not valid JSON.*line 1"),
        ("config.json", b"[]", "JSON object"),
        ("config.json", b"\x80", "UTF-8"),
        ("config.json", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("model.gguf", b"", "GGUF"),
        ("adapter_config.json", b"{}", "LoRA"),
    ],
)
def test_a_damaged_or_foreign_folder_is_explained(tmp_path, name, data, told):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(CheckpointError, match=told):
        open_model(tmp_path)


def test_a_wrong_path_is_explained(tmp_path):
    config = tmp_path / "inner" / "config.json"
    config.parent.mkdir()
    config.touch()
    for path, told in [
        (f"{tmp_path}/typo", "typo does not exist"),
        ("./typo", "typo does not exist"),
        (config, "is a file"),
        (tmp_path, "Did you mean .*inner"),
    ]:
        with pytest.raises(OSError, match=told):
            open_model(path)
