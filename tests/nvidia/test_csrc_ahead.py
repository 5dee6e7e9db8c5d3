"""Kernels compile on idle cores, and one that is needed never waits behind the others."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

pytest.importorskip("triton")

from deepinfer_nvidia.csrc import driver


def test_a_needed_kernel_leaves_the_queue_and_each_is_compiled_once(monkeypatch):
    compiled, may_end = [], threading.Event()

    def compile_source(file, *_):
        assert file != "slow" or may_end.wait(60)
        compiled.append((file, threading.current_thread() is threading.main_thread()))
        return file.encode()

    monkeypatch.setattr(driver, "compile_source", compile_source)
    with ThreadPoolExecutor(1) as compilers:
        monkeypatch.setattr(driver, "_COMPILERS", compilers)
        slow, needed, later = (driver.Module(file, {}) for file in ("slow", "needed", "later"))
        for module in (slow, needed, later, later):
            module.compile_ahead()
        assert needed.cubin == b"needed"
        may_end.set()
    assert (slow.cubin, later.cubin) == (b"slow", b"later")
    assert compiled == [("needed", True), ("slow", False), ("later", False)]
