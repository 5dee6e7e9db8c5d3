"""The command line, but its engine prints its counters before closing frees anything."""

import json
import sys

from deepinfer_core.cli import main
from deepinfer_core.engine.engine import LocalEngine


def close(engine, original=LocalEngine.close):
    print(json.dumps(engine.stats()), flush=True)
    original(engine)


if __name__ == "__main__":
    LocalEngine.close = close
    sys.exit(main())
