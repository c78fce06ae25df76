import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.kernels.cases import CASES, Call, op_calls
from tests.kernels.checks import assert_matches
from tokenjet import ops

ROOT = Path(__file__).parents[2]


def run_module(*arguments, **environment):
    command = [sys.executable, *arguments]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


@pytest.mark.parametrize("name", CASES)
def test_kernel_matches_its_reference(name, device):
    assert_matches(CASES[name](), device)


def test_a_kernel_that_is_wrong_in_one_row_of_512_fails():
    def sloppy(x):
        return x.index_copy(0, torch.tensor([300]), x[300:301] * 1.1)

    with pytest.raises(AssertionError, match="tensor 0"):
        assert_matches(Call(torch.clone, sloppy, (torch.ones(512, 64).bfloat16(),)), "cpu")


@pytest.mark.parametrize("capability", ["80", "90"])
def test_every_kernel_compiles(capability):
    pytest.importorskip("triton")
    lines = run_module("-m", "tests.kernels.compile_for", capability, TRITON_INTERPRET="0")
    built = {line.split()[2] for line in lines.splitlines()}
    source = "".join(p.read_text() for p in (ROOT / "src/tokenjet/kernels").rglob("*.py"))
    assert {"_tiled", "_decode", "_prefill", "grouped_gemm"} <= built
    assert all(f"def {name}(" in source for name in built)


def test_a_launch_is_what_triton_would_make_of_it():
    pytest.importorskip("triton")
    run_module("-m", "tests.kernels.compare_launches", TRITON_INTERPRET="0")


def every_call():
    torch.manual_seed(0)
    calls = [build() for build in CASES.values()]
    return [(call.op, call.args) for call in calls if call.op is not None] + op_calls()


def test_the_cases_reach_every_op_of_the_package():
    defined = {op for op in ops.registered_ops() if ".kernels." in str(op.reference.__module__)}
    assert {op for op, _ in every_call()} == defined


def test_every_op_passes_opcheck():
    # opcheck compares arguments with torch.allclose, which takes neither NaN nor FP8.
    def plain(arg):
        return arg.nan_to_num(0) if getattr(arg, "dtype", None) == torch.float32 else arg

    for op, args in dict(reversed(every_call())).items():
        namespace, name = op.name.split("::")
        fp8 = any(getattr(arg, "dtype", None) == torch.float8_e4m3fn for arg in args)
        checks = ["test_faketensor", "test_autograd_registration"] + ["test_schema"] * (not fp8)
        args = [
            a.nan_to_num(0) if getattr(a, "dtype", 0) == torch.bfloat16 else plain(a) for a in args
        ]
        overload = getattr(getattr(torch.ops, namespace), name).default
        torch.library.opcheck(overload, tuple(args), test_utils=checks)


def test_every_op_passes_validation():
    script = (
        "from tests.kernels.test_kernels import every_call\n"
        "print(len([op(*args) for op, args in every_call()]))"
    )
    assert int(run_module("-c", script, TOKENJET_VALIDATE_OPS="1")) == len(every_call())


def test_the_cpu_path_imports_without_triton():
    script = "import sys; sys.modules['triton'] = None; import tokenjet.runner; print('imported')"
    assert run_module("-c", script) == "imported\n"
