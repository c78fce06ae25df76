import collections
import dataclasses
import os
import pickle

import pytest
import torch
from msgspec.structs import replace
from torch import nn
from torch.export import Dim

from tests.trt.checks import agree, compile_function
from tokenjet import trt
from tokenjet.trt import storage
from tokenjet.trt.plan import Call


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(256, 256, dtype=torch.bfloat16)
        self.register_buffer("wide", torch.randn(256, dtype=torch.float64))

    def forward(self, x):
        return {"y": (self.linear(x).double() * self.wide).clamp(max=float("inf")).float() + 1}


@pytest.fixture(scope="module")
def model():
    module = Mixed()
    for weight in module.parameters():
        weight.data = weight.data.sign()  # sums of these are exact in any order
    return module


@pytest.fixture(scope="module")
def program(model):
    return trt.compile(model, (torch.ones(2, 256).bfloat16(),), ({0: Dim("b", min=1, max=4)},))


@pytest.fixture
def path(program, tmp_path):
    program.save(tmp_path / "model.trt")
    return tmp_path / "model.trt"


def test_a_loaded_program_is_the_same_and_involves_no_pickle(model, program, path, monkeypatch):
    for name in "load", "loads", "Unpickler":
        monkeypatch.delattr(pickle, name)
    loaded = trt.load(path)
    monkeypatch.undo()
    assert loaded.report == program.report and loaded.report.num_engines == 2
    agree(loaded, model, (torch.randn(4, 256).sign().bfloat16(),))
    with pytest.raises(trt.InputError, match="range 1 to 4"):
        loaded.evaluate(torch.ones(5, 256).bfloat16())
    loaded.save(path.with_name("again"))
    assert path.with_name("again").read_bytes() == path.read_bytes()


def test_without_networks_the_weights_are_stored_once(program, path):
    full_bytes = path.stat().st_size
    program.save(path, networks=False)
    assert full_bytes - path.stat().st_size > 256 * 256 * 2
    with pytest.raises(trt.TensorRTError, match="saved without its networks"):
        trt.load(path).evaluate(torch.ones(1, 256).bfloat16())


def test_damage_anywhere_is_named(path):
    good = path.read_bytes()
    places = [*range(40), *range(40, len(good), len(good) // 20), len(good) - 1]
    flipped = [good[:i] + bytes([good[i] ^ 4]) + good[i + 1 :] for i in places]
    for data in (*flipped, *(good[:i] for i in places), good + b"\0", pickle.dumps({})):
        path.write_bytes(data)
        with pytest.raises(trt.TensorRTError, match=r"model.trt .*(damaged|format version)"):
            trt.load(path)


def test_other_versions_and_missing_files_are_named(path, monkeypatch):
    built = storage.trt.__version__
    monkeypatch.setattr(storage.trt, "__version__", "1.99")
    with pytest.raises(trt.TensorRTError, match=f"RTX {built}, and 1.99 is installed"):
        trt.load(path)
    monkeypatch.setattr(storage, "FORMAT_VERSION", 2)
    with pytest.raises(trt.TensorRTError, match="format version 1, and this tokenjet reads 2"):
        trt.load(path)
    with pytest.raises(trt.TensorRTError, match=r"Cannot read .*absent"):
        trt.load(path.with_name("absent"))


@pytest.mark.parametrize("op", ["python.eval", "aten.from_file.default", "load_library", "a.b.c"])
def test_a_file_can_name_only_registered_ops(path, op):
    contents = storage.read(path)
    plan = replace(contents.plan, steps=[Call("y", op, [], [], {})])
    storage.write(path, dataclasses.replace(contents, plan=plan))
    with pytest.raises(trt.TensorRTError, match=op):
        trt.load(path)


def test_a_container_that_would_import_a_module_on_loading_is_refused(tmp_path):
    program = compile_function(lambda x: collections.defaultdict(list, y=x), (torch.ones(1),))
    with pytest.raises(trt.TensorRTError, match="defaultdict"):
        program.save(tmp_path / "program")


def test_dict_keys_that_are_tuples_stay_tuples(tmp_path):
    def function(x):
        return {(0, ("a", 1)): x + 1, 2: x}

    compile_function(function, (torch.ones(1),)).save(tmp_path / "program")
    agree(trt.load(tmp_path / "program"), function, (torch.ones(1),))


def test_a_failed_save_leaves_the_old_file_and_nothing_else(program, path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path.write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(trt.TensorRTError, match="No space left"):
        program.save(path)
    with pytest.raises(trt.TensorRTError, match="not a regular file"):
        program.save(path.parent)
    assert path.read_bytes() == b"old" and list(path.parent.iterdir()) == [path]
