"""A stand-in library that stalls or crashes on request, and otherwise is outlines."""

import os
import signal
from pathlib import Path

from deepinfer_structured.automata import matches
from deepinfer_structured.backends import outlines


class Library(outlines.Library):
    def compile(self, term):
        if matches(term, "stall"):
            Path(os.environ["STALLED_PID_FILE"]).write_text(f"{os.getpid()}\n")
            signal.pause()
        if matches(term, "crash"):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().compile(term)
