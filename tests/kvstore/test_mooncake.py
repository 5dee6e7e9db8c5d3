"""A real master and two engines.

Mooncake's client listens on every interface, and cannot be told not to. So this file runs itself
in a network namespace of its own, which has only loopback.
"""

import os
import shutil
import socket
import subprocess
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import pytest

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "sh"]
PORT = 50051


def test_an_engine_hits_a_prefix_that_another_has_computed(tiny_llama, tmp_path):
    if not find_spec("mooncake"):
        pytest.skip("needs mooncake-transfer-engine")
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"]).returncode:
        pytest.skip("needs unshare, ip and the right to make a network namespace")
    if subprocess.run([*ISOLATED, sys.executable, "-c", "import mooncake.store"]).returncode:
        pytest.skip("Mooncake needs libibverbs")
    command = [*ISOLATED, sys.executable, "-P", __file__, tiny_llama]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "cached: 0 384\n"), done.stderr


def share_a_prefix(model):
    from deepinfer_core import LLM, SamplingParams
    from deepinfer_core.api import StartupError

    def start(lend_gb):
        pool = {"master": f"127.0.0.1:{PORT}", "lend_gb": lend_gb}
        plugins = {"kvstore": {"mooncake": pool}}
        return LLM(model, accelerator="cpu", batch_invariant=True, plugins=plugins)

    def listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", PORT)) == 0

    with pytest.raises(StartupError, match="cannot reach Mooncake's master"):
        start(0)
    program = Path(sys.executable).with_name("mooncake_master")
    addresses = ["--rpc_address=127.0.0.1", f"--rpc_port={PORT}", "--metrics_host=127.0.0.1"]
    with subprocess.Popen([program, *addresses]) as master:
        try:
            assert any(listening() or time.sleep(0.1) for _ in range(600))
            prompt, params = [*range(200), *range(200)], SamplingParams(max_tokens=4, seed=0)
            with start(0.1):  # Only its memory is used, so the entries cross a socket both ways.
                with start(0) as first:
                    [cold] = first.generate(prompt, params)
                with start(0) as second:
                    [warm] = second.generate(prompt, params)
        finally:
            master.kill()
    assert warm.outputs == cold.outputs
    print("cached:", cold.num_cached_tokens, warm.num_cached_tokens)


if __name__ == "__main__":
    share_a_prefix(sys.argv[1])
