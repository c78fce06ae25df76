import os

import pytest
import torch


@pytest.fixture(params=["interpreter", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """Where Triton kernels run: in the interpreter on CPU tensors, or on the GPU."""
    torch.manual_seed(0)
    if request.param == "cuda":
        return torch.device("cuda")
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("this process compiles its kernels for the GPU")
    pytest.importorskip("triton")
    from tests.kernels import interpreter

    interpreter.install(monkeypatch)
    return torch.device("cpu")
