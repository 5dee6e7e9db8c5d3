"""An engine freezes the heap for its own time, and leaves a program's own freezing alone."""

import subprocess
import sys

from deepinfer_core.api import heap

PROGRAM = """
import gc, runpy, sys
frozen_heap = runpy.run_path(sys.argv[1])["frozen_heap"]
old = []
def is_frozen(): return not any(each is old for each in gc.get_objects())

with frozen_heap():
    with frozen_heap():
        pass
    assert is_frozen()
assert not is_frozen()

with frozen_heap():
    gc.freeze()
assert is_frozen()
with frozen_heap():
    pass
assert is_frozen()
"""


def test_only_an_engines_own_freezing_is_undone():
    subprocess.run([sys.executable, "-S", "-c", PROGRAM, heap.__file__], check=True)
