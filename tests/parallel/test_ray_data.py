import os
import shutil
import tempfile
import time
from types import SimpleNamespace

import numpy as np
import pytest

from deepinfer_core.ray_data import Generate
from tests.parallel.support import SMALL, params, start

SETTINGS = SMALL | {"plugins": {"enabled": []}}
PROMPTS = ["a", "", "bc", "def", "g" * 9, "h"]
RAY_LIMITS = (
    "agent_register_timeout_ms",
    "gcs_server_request_timeout_seconds",
    "health_check_timeout_ms",
    "py_gcs_connect_timeout_s",
    "worker_register_timeout_seconds",
)


def test_a_row_comes_back_for_each_output_or_with_its_error(tiny_llama):
    generate = Generate(tiny_llama, params(3, n=2), **SETTINGS)
    batch = generate({"id": np.arange(3), "prompt": np.array(PROMPTS[:3], object)})
    assert batch["id"].tolist() == [0, 0, 1, 2, 2]
    assert batch["error"] == ["", "", "the prompt is empty", "", ""]
    assert list(map(len, batch["generated_token_ids"])) == [3, 3, 0, 3, 3]
    with pytest.raises(ValueError, match="prompt or messages"):
        generate({"question": np.array(["a"])})


@pytest.mark.slow
def test_two_actors_on_a_local_ray(tiny_llama, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))  # Ray writes a token there.
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_DATA_USAGE_CLUSTER_METRICS_DISABLED", "1")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # Everything on 127.0.0.1.
    # On a busy machine Ray's actors would starve, be ended for others' memory, or count as lost.
    monkeypatch.setenv("RAY_worker_niceness", "0")
    monkeypatch.setenv("RAY_memory_monitor_refresh_ms", "0")
    for limit in RAY_LIMITS:
        monkeypatch.setenv(f"RAY_{limit}", "600000" if limit.endswith("_ms") else "600")
    ray = pytest.importorskip("ray", reason="needs the extra `ray`")
    # Even with no dashboard and no statistics, this process would ask which cloud it is in.
    monkeypatch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
    # The 30 s that it gives its node to start have no setting.
    slow = SimpleNamespace(**vars(time) | {"monotonic": lambda: time.monotonic() / 20})
    monkeypatch.setattr("ray._private.node.time", slow)
    chats = [[{"role": "user", "content": prompt}] for prompt in PROMPTS]
    chats[0][0]["name"] = "a key that the other rows lack"
    with start(tiny_llama) as llm:
        expected = {
            "prompt": llm.generate(PROMPTS, params(4)),
            "messages": llm.chat(chats, params(4)),
        }

    class Tagged(Generate):
        def __call__(self, batch):
            answers = super().__call__(batch)
            return answers | {"process": [os.getpid()] * len(answers["error"])}

    folder = tempfile.mkdtemp()  # Short, since Ray's sockets go there.
    local = {"_node_ip_address": "127.0.0.1", "_temp_dir": folder, "object_store_memory": 2**28}
    ray.init("local", num_cpus=4, num_gpus=0, include_dashboard=False, **local)
    try:
        ray.data.DataContext.get_current().wait_for_min_actors_s = 900
        for column, values in {"prompt": PROMPTS, "messages": chats}.items():
            items = [{"id": index, column: value} for index, value in enumerate(values)]
            answered = ray.data.from_items(items, override_num_blocks=6).map_batches(
                Tagged,
                fn_constructor_args=(tiny_llama, params(4)),
                fn_constructor_kwargs=SETTINGS,
                compute=ray.data.ActorPoolStrategy(size=2, max_tasks_in_flight_per_actor=1),
                batch_size=1,
            )
            rows = sorted(answered.take_all(), key=lambda row: row["id"])
            assert len({row["process"] for row in rows}) == 2
            for row, result in zip(rows, expected[column], strict=True):
                assert row["error"] == (result.error or "")
                token_ids = [] if result.error else result.outputs[0].token_ids
                assert list(row["generated_token_ids"]) == token_ids
    finally:
        ray.shutdown()
        shutil.rmtree(folder, ignore_errors=True)
