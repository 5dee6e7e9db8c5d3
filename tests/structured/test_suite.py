"""The JSON Schema Test Suite."""

import json

import pytest
from jsonschema import Draft202012Validator
from referencing import Registry

from deepinfer_bench.studies.schema_suite import bare_xgrammar, read_cases
from deepinfer_core.api import RequestError
from tests.structured.support import ENGINES, compiled, produces, samples
from tests.support import outside_data

ENFORCED = {"xgrammar": 336, "outlines": 328}
PRODUCIBLE = {"xgrammar": 654, "outlines": 629}


def bare_xgrammar_is_right(case, strict):
    try:
        accepts = bare_xgrammar(json.dumps(case["schema"]), strict=strict)
    except RuntimeError:
        return False
    tests = [
        (json.dumps(t["data"], ensure_ascii=False).encode(), t["valid"]) for t in case["tests"]
    ]
    return all(accepts(text) == valid for text, valid in tests)


@pytest.mark.parametrize("engine", ENGINES)
def test_no_invalid_instance_gets_through_and_refusal_is_a_last_resort(engine, monkeypatch):
    # With so few tokens, only a small grammar is quicker to serialise than to compile again.
    monkeypatch.setattr("deepinfer_structured.backends.xgrammar._MAX_SERIALISED", 1 << 17)
    enforced = producible = sampled = 0
    for case in read_cases(outside_data("data/json-schema-suite")):
        schema = case["schema"]
        try:
            constraint = compiled(engine, json_schema=schema)
        except RequestError:
            if engine == "xgrammar":
                assert not any(bare_xgrammar_is_right(case, s) for s in (True, False)), schema
            continue
        enforced += 1
        for test in case["tests"]:
            if produces(constraint, test["data"]):
                assert test["valid"], (schema, test["data"])
                producible += 1
        if "\\\\p{" not in json.dumps(schema):  # The validator cannot read that.
            validator = Draft202012Validator(schema, registry=Registry())
            for text in samples(constraint, 2, max_tokens=60):
                assert validator.is_valid(json.loads(text)), (schema, text)
                sampled += 1
    assert enforced >= ENFORCED[engine]
    assert producible >= PRODUCIBLE[engine]
    assert sampled > enforced
