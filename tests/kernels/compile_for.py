"""Compile every case to machine code without a GPU: `python -m tests.kernels.compile_for 80 90`."""

import sys
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from tests.kernels.cases import CASES
from tokenjet.kernels import launch

SHARED_BYTES = {80: 166912, 89: 101376, 90: 232448, 100: 232448, 120: 101376}


def compiled(capability, function, *args):
    """The kernels that `function` would launch on such a card."""
    card = launch.Card(capability, 132, SHARED_BYTES[capability])
    launch._describe = lambda device: card
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    launch._compiled_ahead.set(kernels := [])
    function(*args)
    return kernels


def main(capabilities):
    for capability in capabilities:
        for name, build in CASES.items():
            call = build()
            needs = 90 if "tma" in name else 89 if call.uses_fp8 else 80
            if capability < needs or ("gluon" in name and capability != 90):
                continue
            for kernel in compiled(capability, call.kernel, *call.args):
                assert kernel.metadata.shared <= SHARED_BYTES[capability], name
                print(capability, name, kernel.name, len(kernel.asm["cubin"]), flush=True)


if __name__ == "__main__":
    main([int(word) for word in sys.argv[1:]])
