from tests.support.graphs import *  # noqa: F403
