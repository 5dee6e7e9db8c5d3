"""Prints how start-up divides one GPU for the released DeepSeek-V4.1, with no GPU and no weights.

    python -m tests.offload.released_plan CONFIG_FOLDER GIB [SETTINGS_AS_JSON]

Every allocation of NVIDIA's backends is counted, and no kernel is launched.
"""

import json
import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

os.environ["TRITON_INTERPRET"] = "1"

import torch

from deepinfer_core.api import HostLink, Memory, Settings
from deepinfer_core.engine.startup import report
from deepinfer_core.engine.startup.load import load_engine
from deepinfer_offload.streaming import HostOffload
from tests.deepseek_v41.absent_gpu import AbsentGpu, Allocator, idle_kernels
from tests.support.plugins import write_entry_point

HOST = Memory(1 << 40, 1 << 40)


class AbsentLink(HostLink):
    mark = copy = wait = gather = lambda *_, **__: None

    def allocate(self, nbytes):
        with patch.object(Allocator, "_count", lambda self, storage: self._storages.add(storage)):
            return torch.empty(nbytes, dtype=torch.uint8, device="meta")


def _resize(tensor, size):
    """The count of allocations sees only new storages."""
    return tensor.set_(tensor.new_empty(size))


def main(folder, gib, settings="{}"):
    planned = []
    with ExitStack() as stack:
        site = stack.enter_context(tempfile.TemporaryDirectory())
        write_entry_point(Path(site), "absent", "tests.deepseek_v41.absent_gpu")
        sys.path.insert(0, site)
        for stand_in in (
            idle_kernels(),
            patch("deepinfer_offload.host_buffers.host_memory", lambda: HOST),
            patch("deepinfer_offload.plan.host_memory", lambda: HOST),
            patch.object(torch.Tensor, "resize_", _resize),
            patch.object(HostOffload, "stats", lambda _: {}),
            patch.object(report, "tell_residency", lambda found, *_: planned.append(found)),
            patch.multiple(AbsentGpu, total=int(gib) << 30, host_link=AbsentLink()),
        ):
            stack.enter_context(stand_in)
        given = {
            "model": folder,
            "load_format": "dummy",
            "accelerator": "absent_gpu",
            "backends": dict.fromkeys(
                ("attention", "gemm", "dispatch", "layer_ops", "sampler"), "triton"
            ),
            "plugins": {"enabled": ["absent", "nvidia", "spec"]},
        }
        engine = load_engine(Settings(**given | json.loads(settings)))
    print({name: round(size / 1e9, 1) for name, size in vars(planned[0]).items()})
    keys = "max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens", "max_model_len"
    print(engine.settings.model_dump(include=set(keys)))
    print("scratch:", [round(peak / 1e9, 1) for peak in engine.platform.peaks])


if __name__ == "__main__":
    main(*sys.argv[1:])
