from pathlib import Path

import pytest

from tests.deepseek_v41.support import start_with_model

MAPPINGS = Path("/proc/self/smaps")


@pytest.mark.skipif(not MAPPINGS.exists(), reason="only Linux shows the advice")
def test_a_table_that_is_read_from_its_file_has_no_read_ahead():
    llm, model = start_with_model()
    with llm:
        table = next(iter(model.engrams.values())).codes.data
        flags = []
        for line in MAPPINGS.read_text().splitlines():
            key, *values = line.split()
            if not key.endswith(":"):
                start, end = (int(bound, 16) for bound in key.split("-"))
            elif key == "VmFlags:" and start <= table.data_ptr() < end:
                flags = values
    assert "rr" in flags
