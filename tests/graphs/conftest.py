"""Devices to capture on."""

import pytest
import torch

from tests.graphs.simulated import SimulatedRecorder
from tokenjet.ops.capture import Recorder

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)


def _device(request, monkeypatch):
    torch.manual_seed(0)
    if request.param == "simulated":
        monkeypatch.setattr(Recorder, "supports", SimulatedRecorder.supports)
        monkeypatch.setattr("tokenjet.graphs.pool.Recorder", SimulatedRecorder)
    return torch.device("cuda", 0) if request.param == "cuda" else torch.device("cpu")


@pytest.fixture(params=["simulated", CUDA])
def device(request, monkeypatch):
    """A GPU, and a CPU on which capture is simulated."""
    return _device(request, monkeypatch)


@pytest.fixture(params=["cpu", "simulated", CUDA])
def any_device(request, monkeypatch):
    """Those, and a CPU as users have it."""
    return _device(request, monkeypatch)
