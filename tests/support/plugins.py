import os
import sys
from functools import lru_cache
from importlib.metadata import entry_points

from deepinfer_core import registry


def write_entry_point(site, name, module):
    info = site / f"test_plugin_{name}-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(
        f"Metadata-Version: 2.1\nName: test-plugin-{name}\nVersion: 1.0\n"
    )
    (info / "entry_points.txt").write_text(f"[deepinfer]\n{name} = {module}\n")


def remember_entry_points():
    """A search reads a file of every installed package, which is half of a tiny engine's start."""

    @lru_cache(8)
    def search(folders, **query):
        return entry_points(**query)

    def listing(folder):
        return folder, *next(os.walk(folder), ((), ()))[1]

    registry.entry_points = lambda **query: search(tuple(map(listing, sys.path)), **query)
