"""transformers caps tokenizers wherever these tests run, so they never meet what a user may get."""

import tomllib
from pathlib import Path

import tokenizers
from packaging.requirements import Requirement


def test_pip_cannot_choose_a_major_release_of_tokenizers_that_is_untested():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    allowed = {r.name: r.specifier for r in map(Requirement, project["dependencies"])}["tokenizers"]
    major = int(tokenizers.__version__.split(".")[0])
    assert tokenizers.__version__ in allowed
    assert f"{major + 1}.0.0" not in allowed
