"""What importing the package does, and does not do."""

import os
import subprocess
import sys

import pytest


def python(code, **env):
    inherited = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=inherited | env, capture_output=True, text=True, check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the report of GNU's OpenMP")
def test_torchs_threads_do_not_spin():
    result = python("from tokenjet import LLM; import torch", OMP_DISPLAY_ENV="verbose")
    assert "GOMP_SPINCOUNT = '0'" in result.stderr


def test_the_users_own_wait_policy_stays():
    code = "import os, tokenjet; print(os.environ['OMP_WAIT_POLICY'])"
    assert python(code, OMP_WAIT_POLICY="ACTIVE").stdout == "ACTIVE\n"


def test_a_batch_job_needs_torch_only_in_the_engine():
    modules = "tokenjet.cli, tokenjet.frontend.batch_prompts, tokenjet.server.batch"
    assert python(f"import sys, {modules}; print('torch' in sys.modules)").stdout == "False\n"


def test_the_engine_starts_without_sympy_and_leaves_the_collector_on():
    code = """
import gc, sys
from tokenjet.core.settings import EngineSettings
from tokenjet.engine import launch
with launch._first_start(EngineSettings("model")):
    print("sympy" in sys.modules, gc.isenabled())
print(any(each is vars(sys.modules["torch"]) for each in gc.get_objects()))
"""
    assert python(code).stdout == "False True\nTrue\n"
