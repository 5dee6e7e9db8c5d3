import pytest

from deepinfer_cpu import library


@pytest.fixture(params=[8, 16], ids=["avx2", "avx512"], autouse=True)
def lanes(request, monkeypatch):
    if library.lanes() < request.param:
        pytest.skip("this CPU lacks the instructions")
    monkeypatch.setattr(library, "lanes", lambda: request.param)
    return request.param
