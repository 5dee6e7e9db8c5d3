"""HCCL's process group, over gloo on loopback."""

import torch

from deepinfer_core.distributed.groups import gloo

from . import npu


class ProcessGroupHCCL:
    class Options:
        __slots__ = ("_timeout", "global_ranks_in_group", "group_id")

    def __init__(self, store, rank, size, options, /):
        assert len(options.global_ranks_in_group) == size
        self._gloo = gloo(store, rank, size, options._timeout, loopback=True)
        self.rank, self.size = self._gloo.rank, self._gloo.size
        self._device = npu.current_device()
        mine = torch.tensor([[self._device, sum(options.group_id.encode())]] * size)
        theirs = torch.empty_like(mine)
        self._gloo.alltoall_base(theirs, mine, [], []).wait()
        devices, names = map(set, theirs.T.tolist())
        assert len(devices) == size and len(names) == 1, "a device each, and one name"

    def alltoall_base(self, output, input, output_sizes, input_sizes, /):
        assert npu.current_device() == self._device
        assert output.is_contiguous() and input.is_contiguous() and output.dtype == input.dtype
        for tensor, sizes in ((output, output_sizes), (input, input_sizes)):
            assert sum(sizes) == len(tensor) if sizes else len(tensor) % self.size() == 0

        @npu.kernel
        def exchange(input):
            result = torch.empty_like(output)
            self._gloo.alltoall_base(result, input, output_sizes, input_sizes).wait()
            return result

        return _Work(output, exchange(input))

    def _allgather_base(self, output, input, /):
        assert len(output) == self.size() * len(input)
        return self.alltoall_base(output, input.repeat(self.size()), [], [])

    def shutdown(self):
        self._gloo.shutdown()

    def abort(self):
        self._gloo.abort()


class _Work:
    """The output is valid only after `wait`."""

    def __init__(self, output, result):
        output.view(torch.uint8).fill_(0xFF)
        self.wait = lambda: output.copy_(result)
