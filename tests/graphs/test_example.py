"""The example of the graphs page runs."""

import runpy
from pathlib import Path

import torch


def test_the_example_runs(any_device, capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: any_device.type == "cuda")
    torch.compiler.reset()
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "piecewise_graph.py"))
    assert capsys.readouterr().out.count(f"on {any_device.type}: all three agree") == 5
