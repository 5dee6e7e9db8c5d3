"""One client's slow constraints do not keep the compiler from the others."""

from concurrent.futures import Future

import pytest

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import ConstraintEngine, RequestError
from deepinfer_core.engine.structured_output.compile_queue import COMPILES_PER_OWNER
from deepinfer_structured import plugin


class Patient(ConstraintEngine):
    """Its compiles end when the test says so."""

    def __init__(self):
        self.futures = {}

    def compile(self, params):
        if params.regex == "bad":
            raise RequestError("it is bad")
        return self.futures.setdefault(params.regex, Future())


@pytest.fixture
def shared(tiny_llama, monkeypatch):
    compiler = Patient()
    monkeypatch.setattr(plugin, "StructuredEngine", lambda *_, **__: compiler)
    with LLM(str(tiny_llama)) as llm:

        def submit(regex, owner=None):
            prompt = llm.engine.encode("a")
            return llm.engine.submit(prompt, SamplingParams(regex=regex), owner=owner)

        yield llm.engine, submit, compiler.futures


def errors(updates):
    return {update.request_id: update.result.error for update in updates}


def test_an_owner_has_only_its_share_of_the_compiles_even_if_it_leaves_them(shared):
    engine, submit, futures = shared
    first = [submit(f"a{index // 2}", "greedy") for index in range(2 * COMPILES_PER_OWNER)]
    bad, last = submit("bad", "greedy"), submit("last", "greedy")
    submit("modest", "another")
    assert not engine.step()
    assert len(futures) == COMPILES_PER_OWNER + 1 and "modest" in futures

    for future in futures.values():
        future.set_running_or_notify_cancel()
    for request in first:
        engine.abort(request)
    assert errors(engine.step()).keys() == set(first) and "last" not in futures

    futures["a0"].set_exception(RequestError("too slow"))
    assert errors(engine.step()) == {bad: "it is bad"}
    futures["last"].set_exception(RequestError("too slow"))
    assert errors(engine.step()) == {last: "too slow"}


def test_a_compile_is_cancelled_with_the_last_request_that_waits_for_it(shared):
    engine, submit, futures = shared
    for request, cancelled in [(submit("a"), False), (submit("a"), True)]:
        engine.abort(request)
        engine.step()
        assert futures["a"].cancelled() == cancelled
