"""Fixtures and markers for the whole suite."""

import pytest

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def smollm():
    """The folder of a small trained model. Tests that use it carry the `hub` marker."""
    from huggingface_hub import snapshot_download

    return snapshot_download(SMOLLM, allow_patterns=["*.json", "*.safetensors", "*.jinja"])
