"""Engines with one vocabulary share a worker for their constraints. It takes seconds to start."""

from contextlib import contextmanager
from unittest.mock import patch

from deepinfer_structured.compiler import Compiler


class Workers:
    """A worker keeps nothing but the vocabulary: each job goes to a fork, with its own settings."""

    def __init__(self):
        self._owners = {}

    @contextmanager
    def shared(self):
        connect = Compiler._connect

        def to_the_shared_one(compiler, spellings):
            if compiler._closed:
                raise EOFError
            key = compiler._module, *spellings
            return connect(self._owners.setdefault(key, Compiler(key[0], 0, 0)), spellings)

        with patch.object(Compiler, "_connect", to_the_shared_one):
            yield

    def process_ids(self):
        return [owner._worker[0].pid for owner in self._owners.values()]

    def close(self):
        for owner in self._owners.values():
            owner.close()
