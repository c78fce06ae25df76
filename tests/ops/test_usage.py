"""The example and the command of the ops page run."""

import runpy
from pathlib import Path

import pytest
from typer.testing import CliRunner

from tokenjet.cli import app


def test_the_example_runs(capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "custom_op.py"))
    printed = capsys.readouterr().out
    assert printed.count(" wins ") == 3 and "torch.ops.example.project.default" in printed


def test_bench_ops_prints_four_times_for_each_count():
    result = CliRunner().invoke(app, ["bench", "ops", "--rounds", "1"])
    rows = [line.split() for line in result.stdout.splitlines()[2:]]
    assert [row[0] for row in rows] == ["1", "5", "11", "30", "51"]
    assert all(float(time) > 0 for row in rows for time in row[1:5])


@pytest.mark.parametrize("flag", ["--arguments", "--rounds"])
@pytest.mark.parametrize("count", ["0", "-1"])
def test_bench_ops_refuses_counts_that_are_not_positive(flag, count):
    result = CliRunner().invoke(app, ["bench", "ops", flag, count])
    assert result.exit_code == 2 and f"Invalid value for {flag!r}" in result.output
