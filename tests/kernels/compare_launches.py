"""Check, without a GPU, that `launch` gives a kernel's launcher what `kernel[grid]` gives it."""

from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget

from tokenjet.kernels import launch


@launch.jit()
def fill(out, count, value, BLOCK: tl.constexpr = 16):
    at = tl.arange(0, BLOCK)
    tl.store(out + at, value, at < count)


def main():
    calls, loaded = [], []

    def record(*args):
        calls.append((*args[:6], args[9].data_ptr(), *args[10:]))  # all but the hooks

    def load_binary(name, *rest):
        loaded.append(name)
        return 1, len(loaded), 0, 0, 1024

    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 7,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
        launcher_cls=lambda source, metadata: record,
        utils=SimpleNamespace(
            load_binary=load_binary, get_device_properties=lambda _: {"max_shared_mem": 1 << 16}
        ),
    )
    triton.runtime.driver.set_active(driver)
    out = torch.empty(64)
    cases = [
        ((2,), (out, 5, 1.0), {}),
        ((2, 3), (out, 7, 2.0), {}),
        ((2, 3, 4), (out[1:], 5, 1.0), {}),
        ((2,), (out, 16, 1.0), {}),
        ((2,), (out, 5, 1.0), {"BLOCK": 32}),
        ((2,), (out, 5, 1.0), {"num_warps": 1}),
    ]
    with launch.compiling():
        for grid, args, options in cases[:-1]:
            launch.launch(fill, grid, *args, **options)
    assert (calls, len(loaded)) == ([], 4)
    assert not triton.knobs.compilation.store_binary_only  # other people's kernels keep their IR
    for grid, args, options in cases * 2:
        launch.launch(fill, grid, *args, **options)
        fill[grid](*args, **options)
        assert calls.pop() == calls.pop()
    assert len(loaded) == 5


if __name__ == "__main__":
    main()
