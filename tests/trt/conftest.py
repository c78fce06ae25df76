import pytest

pytest.importorskip("tensorrt_rtx")


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.manual_seed(0)
