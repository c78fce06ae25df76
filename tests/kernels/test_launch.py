import threading
from types import SimpleNamespace

import pytest

from tokenjet.kernels import launch

triton = pytest.importorskip("triton")


class Kernel:
    """Notes the thread that loads it."""

    def __init__(self, *types, fits=True):
        self.src, self.metadata = SimpleNamespace(signature=dict(enumerate(types))), None
        self.fits, self.loaded_by = fits, None

    def __getitem__(self, grid):
        if not self.fits:
            raise triton.OutOfResources(2, 1, "shared memory")
        self.loaded_by = threading.current_thread()


@pytest.fixture
def builders(monkeypatch):
    threads = []
    active = SimpleNamespace(launcher_cls=lambda *args: threads.append(threading.current_thread()))
    monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=active))
    return threads


def test_each_launcher_is_built_once_in_a_pool_and_one_thread_loads_the_kernels(builders):
    tiled = [Kernel(f"tensordesc<bf16[{rows}, 64]>", "i32") for rows in (16, 32)]
    kernels = {Kernel("*bf16", "i32"), Kernel("*fp32", "i32"), Kernel("*bf16"), *tiled}
    launch._load(kernels, False)
    assert len(builders) == 3
    assert threading.current_thread() not in builders
    assert {kernel.loaded_by for kernel in kernels} == {threading.current_thread()}


def test_a_kernel_too_large_for_the_card_is_an_error_unless_those_are_ignored(builders):
    small, large = Kernel("i32"), Kernel("i32", fits=False)
    launch._load({small, large}, True)
    assert small.loaded_by
    with pytest.raises(triton.OutOfResources):
        launch._load({small, large}, False)
