import os

import pytest

from tests.support.plugins import write_entry_point


@pytest.fixture(scope="module", autouse=True)
def environment(tmp_path_factory):
    """Ranks get a thread each, and can find the plugin `replaying`."""
    site = tmp_path_factory.mktemp("site")
    write_entry_point(site, "replaying", "tests.support.graphs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OMP_NUM_THREADS", os.environ.get("OMP_NUM_THREADS", "1"))
        patch.syspath_prepend(site)
        yield
