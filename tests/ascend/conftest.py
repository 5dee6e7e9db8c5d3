import os
import sys
from pathlib import Path

import pytest

FOLDERS = [Path(__file__).parent / "double", Path(__file__).parents[2]]


def _forget():
    for name in [n for n in sys.modules if n.startswith(("torch_npu", "deepinfer_ascend."))]:
        del sys.modules[name]


@pytest.fixture(scope="module")
def torch_npu():
    """The double, for one file's tests and their subprocesses. After that no NPU is present."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(FOLDERS[0])
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, FOLDERS)), prepend=os.pathsep)
        _forget()
        import torch_npu

        with torch_npu.additions:
            yield torch_npu
        _forget()
