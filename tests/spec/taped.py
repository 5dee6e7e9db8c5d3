from tests.support.graphs import NoWaits, Tape, tensors_in  # noqa: F401
