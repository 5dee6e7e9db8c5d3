"""Python runs this at the start of each process of a test's server, to take the clock out of it."""

import math
import os
import sys
import time
from concurrent.futures import wait
from pathlib import Path


def obey_step_limit(file):
    """At the limit an engine computes nothing, but still takes, counts and ends requests."""
    from deepinfer_core.engine.engine import LocalEngine

    step = LocalEngine._step

    def limited_step(engine):
        limit = float(file.read_text())
        if engine._counts["steps"] >= limit:
            time.sleep(0.005)
            return
        if limit < math.inf:  # How many steps a load takes must not be left to its thread.
            engine._connector.load()
            wait([load.future for load in engine._connector._loader._loads.values()])
        step(engine)

    LocalEngine._step = limited_step


if "deepinfer_serve.worker" in sys.orig_argv:
    obey_step_limit(Path(os.environ["STEP_LIMIT_FILE"]))
    if most := os.environ.get("MAX_KNOWN_KEYS"):
        from deepinfer_core.engine.kv_transfer import store_client

        store_client.MAX_KNOWN_KEYS = int(most)
elif "route" in sys.orig_argv:
    from deepinfer_serve import router

    router.OUTAGE_SECONDS = math.inf  # However long a new engine takes to start.
