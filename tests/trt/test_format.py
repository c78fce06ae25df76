"""A file that an earlier commit wrote must still load, and mean the same.

If these fail, the format has changed. Undo that, or raise `storage.FORMAT_VERSION` and run
`python -m tests.trt.test_format` to write the new version's sample.
"""

import dataclasses
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.trt.checks import agree
from tokenjet import trt
from tokenjet.trt import storage
from tokenjet.trt.plan import Engine

SAMPLE = Path(__file__).with_name(f"format_{storage.FORMAT_VERSION}.trt")
BUILT_WITH = "sample"  # in place of TensorRT's version, as the sample holds no real engine


class Sample(nn.Module):
    """Has engines and PyTorch calls, each kind of argument, and each layer that has settings."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.tensor(5))
        self.register_buffer("wide", torch.arange(4.0).double())
        self.register_buffer("weight", torch.arange(16.0).view(4, 4).bfloat16())

    def forward(self, cache, update, shift, mode):
        index, values = update
        cache[index] = cache[index] + values.relu() @ self.weight.float()
        self.calls += 1
        image = F.max_pool2d(F.conv2d(cache[None, None], cache[None, None, :2, :2]), 2)
        scale = 2 if index.shape[0] / 2 < 2 else 3
        wide = torch.cond(cache.sum() > 0, torch.neg, torch.abs, (self.wide,)) * 1j
        ranks = cache.sort().indices + torch.arange(4) * shift
        return {
            "image": image.softmax(-1).cumsum(-1).exp() * scale,
            "rest": (wide.imag.to(torch.float32) + index.shape[0], ranks, self.calls + 0, None),
        }


def arguments(count, shift):
    values = torch.arange(count * 4.0).view(count, 4) - 3
    return torch.arange(24.0).view(6, 4) / 8, [torch.arange(count) - 1, values], shift, 0.5


def compile_sample():
    count = {0: Dim.DYNAMIC(max=5)}
    dims = None, [count, count], Dim.DYNAMIC(min=0, max=9), None
    return trt.compile(Sample(), arguments(2, 3), dims)


def write_sample():
    contents = compile_sample()._contents
    engines = [step.name for step in contents.plan.steps if isinstance(step, Engine)]
    tensors = contents.tensors | dict.fromkeys(engines, torch.zeros(4, dtype=torch.uint8))
    storage.trt.__version__ = BUILT_WITH
    storage.write(SAMPLE, dataclasses.replace(contents, tensors=tensors))


@pytest.fixture
def program(monkeypatch):
    monkeypatch.setattr(storage.trt, "__version__", BUILT_WITH)
    return trt.load(SAMPLE)


def test_the_sample_computes_what_its_module_does(program):
    module = Sample()
    for count, shift in (2, 0), (3, 9):
        agree(program, module, arguments(count, shift))
    assert program.buffers == {"calls": 7}
    with pytest.raises(trt.InputError, match="The program needs"):
        program.evaluate(*arguments(4, 1))


def test_the_sample_is_saved_again_byte_for_byte(program, tmp_path):
    program.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == SAMPLE.read_bytes()


def test_a_new_program_describes_its_layers_as_the_sample_does(program):
    def settings(program):
        engines = [step for step in program._plan.steps if isinstance(step, Engine)]
        layers = [layer for engine in engines for layer in engine.definition.layers]
        return {layer.kind: sorted(layer.settings) for layer in layers}

    new, old = settings(compile_sample()), settings(program)
    assert all(new[kind] == old[kind] for kind in new.keys() & old.keys())


if __name__ == "__main__":
    write_sample()
