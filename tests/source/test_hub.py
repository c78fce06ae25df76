"""Hub ids: what is downloaded, when, and what happens without a network."""

import json
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub.constants
import pytest

from tokenjet.core.errors import CheckpointError
from tokenjet.source import open_model

COMMIT = "c" * 40
SHARDS = ["a.safetensors", "b.safetensors"]
INDEX = "model.safetensors.index.json"
GPTQ = "gptq_model-4bit-128g.safetensors"


class Hub:
    """One repository, which downloads into a cache with the real layout."""

    def __init__(self, cache):
        self.root = cache / "models--org--model"
        self.online, self.commit = True, COMMIT
        self.downloaded = []
        unwanted = ["consolidated.safetensors", "original/model.safetensors", "m.bin", "model.py"]
        self.files = dict.fromkeys([*SHARDS, *unwanted, "tokenizer.json"], "")
        self.files["config.json"] = {"model_type": "llama"}
        self.files[INDEX] = {"weight_map": dict(zip("xy", SHARDS, strict=True))}

    def snapshot_download(self, repo_id, revision, allow_patterns, cache_dir, tqdm_class=None):
        if cache_dir:
            self.root = Path(cache_dir) / self.root.name
        folder = self.root / "snapshots" / self.commit
        if repo_id != "org/model" or not (self.online or revision is None):
            raise ConnectionError("no route")
        folder.mkdir(parents=True, exist_ok=True)
        (self.root / "refs").mkdir(exist_ok=True)
        (self.root / "refs" / "main").write_text(self.commit)
        for name, value in self.files.items():
            wanted = any(fnmatch(name, pattern) for pattern in allow_patterns)
            if wanted and not (folder / name).exists():
                (folder / name).write_text(json.dumps(value))
                self.downloaded.append((name, revision))
        return str(folder)

    def list_repo_files(self, repo_id, revision):
        return list(self.files)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.list_repo_files)
    return hub


def test_all_of_a_model_goes_to_the_download_dir(hub, tmp_path):
    source = open_model("org/model", download_dir=str(tmp_path / "mine"))
    hub.root = tmp_path / hub.root.name
    assert all(path.is_relative_to(tmp_path / "mine") for path in source.weight_files())


def test_weights_download_on_request_from_the_commit_of_the_config(hub):
    source = open_model("org/model")
    assert {name for name, _ in hub.downloaded} == {"config.json", "tokenizer.json", INDEX}
    hub.downloaded.clear()
    assert [path.name for path in source.weight_files()] == SHARDS
    assert hub.downloaded == [(name, COMMIT) for name in SHARDS]


@pytest.mark.parametrize(
    ("base", "stored", "wanted"),
    [
        (None, [GPTQ], [GPTQ]),
        (None, [f"{GPTQ}.index.json", *SHARDS], SHARDS),
        ("mine", ["mine.safetensors", GPTQ], ["mine.safetensors"]),
        ("renamed since", ["model.safetensors", GPTQ], ["model.safetensors"]),
    ],
)
def test_autogptqs_weights_download_under_their_own_name(hub, base, stored, wanted):
    hub.files |= dict.fromkeys(stored, hub.files.pop(INDEX))
    hub.files["quantize_config.json"] = dict(bits=4, group_size=128, model_file_base_name=base)
    files = open_model("org/model").weight_files()
    assert [name for name, revision in hub.downloaded if revision] == wanted
    hub.online = False
    assert open_model("org/model").weight_files() == files
    assert [path.name for path in files] == wanted


def test_a_cached_model_is_not_downloaded_again(hub):
    files = open_model("org/model").weight_files()
    hub.downloaded.clear()
    assert open_model("org/model").weight_files() == files
    assert hub.downloaded == []


def test_a_download_that_was_cut_off_goes_on(hub):
    templates = ["chat_template.jinja", "chat_template.json"]
    hub.files |= dict.fromkeys(templates, "")
    folder = open_model("org/model").weight_files()[0].parent
    for name in templates:
        (folder / name).unlink()
    open_model("org/model")
    assert all((folder / name).is_file() for name in templates)


def test_a_branch_that_has_moved_on_is_followed(hub):
    open_model("org/model").weight_files()
    hub.commit, hub.files["config.json"]["vocab_size"] = "d" * 40, 77
    source = open_model("org/model")
    assert source.spec.vocab_size == 77
    assert source.weight_files()[0].parent.name == hub.commit


def test_without_a_network_only_what_is_not_cached_fails(hub):
    spec = open_model("org/model").spec
    hub.online = False
    source = open_model("org/model")
    assert source.spec == spec
    with pytest.raises(OSError, match=r"org/model.*no route"):
        source.weight_files()
    with pytest.raises(OSError, match=r"org/other.*no route"):
        open_model("org/other")


def test_absent_and_pickled_weights_are_named(hub):
    del hub.files[SHARDS[1]]
    with pytest.raises(FileNotFoundError, match=SHARDS[1]):
        open_model("org/model").weight_files()
    (hub.root / "snapshots" / COMMIT / INDEX).unlink()
    hub.files = {"config.json": {"model_type": "llama"}, "pytorch_model.bin": ""}
    with pytest.raises(CheckpointError, match="pickled"):
        open_model("org/model").weight_files()


@pytest.mark.hub
def test_a_real_id_opens_as_its_folder_does(smollm, capfd):
    by_id, by_folder = open_model("HuggingFaceTB/SmolLM2-135M-Instruct"), open_model(smollm)
    assert (by_id.spec, by_id.eos_token_ids) == (by_folder.spec, (2,))
    assert by_id.weight_files() == by_folder.weight_files()
    assert capfd.readouterr().err == ""  # nothing was downloaded, so there is no bar
