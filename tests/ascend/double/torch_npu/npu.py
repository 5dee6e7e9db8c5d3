"""`torch_npu.npu`: two devices, whose tensors are the CPU's."""

import functools
import time
from collections import Counter
from contextlib import ExitStack, contextmanager

import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.support.graphs import NoWaits, Tape, tensors_in

MEMORY = 1 << 30

calls = Counter()
"""How often each kernel ran, and each graph method."""


class _Current:
    device = 0
    stream = None
    tape = None


def kernel(function):
    """Make a function one step of the device, which a graph records whole."""

    def run(*args, **kwargs):
        calls[function.__name__] += 1
        return function(*args, **kwargs)

    @functools.wraps(function)
    def launch(*args, **kwargs):
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            in_place = function.__name__.endswith("_")
            if _Current.tape and in_place:
                _Current.tape.overwritten.append((args[0], args[0].clone()))
            result = run(*args, **kwargs)
        if _Current.tape:
            outputs = [] if in_place else tensors_in(result)
            _Current.tape.operations.append((functools.partial(run, *args, **kwargs), outputs))
        return result

    return launch


def pin_memory(tensor):
    assert not _Current.tape, "a graph would keep the host's address"
    return tensor.clone()


class utils:
    @staticmethod
    def get_cann_version():
        return "9.2.0"


def is_available():
    return True


def device_count():
    return 2


def current_device():
    return _Current.device


def _check(index):
    assert index in range(device_count())


@contextmanager
def _set(name, value):
    before = getattr(_Current, name)
    setattr(_Current, name, value)
    try:
        yield
    finally:
        setattr(_Current, name, before)


def device(device):
    _check(device)
    return _set("device", device)


def get_device_name(device_name):
    _check(device_name)
    return "Ascend950 (double)"


def mem_get_info(device):
    _check(device)
    return MEMORY // 8 + MEMORY // 64, MEMORY


def empty_cache():
    assert not _Current.tape


def reset_peak_memory_stats(device):
    _check(device)


def memory_allocated(device):
    _check(device)
    return MEMORY // 2


def memory_reserved(device):
    _check(device)
    return 0


def max_memory_allocated(device):
    return memory_allocated(device) + (1 << 20)


def synchronize(device):
    _check(device)
    assert not _Current.tape


class Event:
    def __init__(self, enable_timing=False):
        self._timed, self._time = enable_timing, None

    def synchronize(self):
        assert self._time and not _Current.tape

    def elapsed_time(self, end_event):
        assert self._timed and end_event._timed
        return (end_event._time - self._time) * 1000


class Stream:
    def __init__(self, device):
        _check(device)
        self.device, self._index = torch.device("cpu"), device

    def record_event(self, event=None):
        event = event or Event()
        event._time = time.perf_counter()
        return event


def default_stream(device):
    return Stream(device)


def current_stream():
    return _Current.stream or default_stream(current_device())


def stream(stream):
    assert stream._index == current_device()
    return _set("stream", stream)


def graph_pool_handle():
    return (0, 1)


class NPUGraph:
    """A replay runs what was recorded, with the host's values of then, and no Python."""

    def capture_begin(self, pool, capture_error_mode):
        assert _Current.stream, "the default stream cannot capture"
        assert pool == graph_pool_handle()
        assert capture_error_mode in ("global", "thread_local", "relaxed")
        self._tape, self._recording = Tape(), ExitStack()
        for context in (NoWaits(), self._tape, _set("tape", self._tape)):
            self._recording.enter_context(context)

    def capture_end(self):
        self._recording.close()
        for target, before in reversed(self._tape.overwritten):
            target.copy_(before)

    def replay(self):
        calls["replay"] += 1
        for operation, outputs in self._tape.operations:
            for output, value in zip(outputs, tensors_in(operation()), strict=False):
                output.copy_(value)
