"""Fixtures and markers for the whole suite."""

import os

import pytest
import torch

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Triton reads this when it is first imported. Without a GPU, its kernels run on CPU tensors.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def smollm():
    """The folder of a small trained model. Tests that use it carry the `hub` marker."""
    from huggingface_hub import snapshot_download

    return snapshot_download(SMOLLM, allow_patterns=["*.json", "*.safetensors", "*.jinja"])
