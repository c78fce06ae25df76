"""Seeds these tests, and skips them where TensorRT for RTX is not installed."""

from importlib.util import find_spec

import pytest
import torch


class _SkippedFile(pytest.File):
    """Stands for a file that cannot be imported. With no item at all, pytest would exit with 5."""

    def collect(self):
        item = _SkippedTests.from_parent(self, name="all")
        item.add_marker(pytest.mark.skip(reason="needs tensorrt_rtx: pip install '.[trt]'"))
        yield item


class _SkippedTests(pytest.Item):
    def runtest(self):
        raise NotImplementedError

    def reportinfo(self):
        return self.path, 0, self.name


def pytest_pycollect_makemodule(module_path, parent):
    # Skipping as this file is imported would crash pytest when it is given a path in this folder.
    if find_spec("tensorrt_rtx") is None:
        return _SkippedFile.from_parent(parent, path=module_path)
    return None


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
