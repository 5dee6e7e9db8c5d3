"""Input far past a stated limit is refused without being held in memory."""

import os
import tracemalloc
from pathlib import Path

import pytest

from deepinfer_batch.inputs.files import File
from deepinfer_batch.inputs.text import JsonRows
from deepinfer_core.api import StartupError
from deepinfer_core.config import load_settings
from deepinfer_core.loader.checkpoint import Checkpoint
from deepinfer_core.loader.folder import Folder
from deepinfer_core.loader.shards import Shards


def read_shard(path):
    _, faults = Shards(Folder(Path()), (path.name,)).read_headers([path.name])
    raise StartupError(faults[path.name])


def read_rows(path):
    return list(JsonRows(File(path.name, path)).records())


@pytest.mark.parametrize(
    ("name", "head", "read", "cause", "mebibytes"),
    [
        ("a.toml", b"#   ", lambda path: load_settings(path, {}), "1,048,576 bytes", 4),
        ("config.json", b"{", lambda _: Checkpoint.open("."), "268,435,456 bytes", 1),
        (
            "model.safetensors",
            (2**32).to_bytes(8, "little"),
            read_shard,
            "not a safetensors file",
            1,
        ),
        ("rows.json", b'[{"prompt": "', read_rows, "67,108,864 characters", 200),
    ],
    ids=["settings", "checkpoint", "shard", "array"],
)
def test_a_file_of_8_gib(name, head, read, cause, mebibytes):
    (path := Path(name)).write_bytes(head)
    os.truncate(path, 8 << 30)  # A hole takes no disk.
    tracemalloc.start()
    try:
        with pytest.raises(StartupError, match=cause):
            read(path)
        assert tracemalloc.get_traced_memory()[1] < mebibytes << 20
    finally:
        tracemalloc.stop()
        path.unlink()
