import math
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel

from deepinfer_core import SamplingParams
from deepinfer_core.api import params

WHOLE = ["max_tokens", "min_tokens", "top_k", "seed", "n", "logprobs", "prompt_logprobs"]
REAL = ["temperature", "top_p", "min_p"]
REAL += ["presence_penalty", "frequency_penalty", "repetition_penalty"]

INVALID = {
    "max_tokens": [0, -1],
    "min_tokens": [-1, None],
    "temperature": [-0.1, None],
    "top_p": [-0.1, 1.01],
    "top_k": [-2],
    "min_p": [-0.1, 1.01],
    "seed": [2**64, -(2**63) - 1, 10**5000],
    "n": [0, params.MAX_CHOICES + 1],
    "presence_penalty": [2.1, -2.1],
    "frequency_penalty": [2.1, -2.1],
    "repetition_penalty": [0, -1],
    "logprobs": [-2],
    "prompt_logprobs": [-2],
    "ignore_eos": ["perhaps", 2],
    "stop": [
        *("", [""], 5, [None], "\ud800"),
        "x" * (params.MAX_STOP_LENGTH + 1),
        ["x"] * (params.MAX_STOP_STRINGS + 1),
        ["x" * 1024] * (params.MAX_STOP_CHARACTERS // 1024 + 1),
    ],
    "stop_token_ids": [-1, [1.5], "end", True, [True], [10**5000], range(2000)],
    "logit_bias": [
        *({-1: 1}, {"word": 1}, {True: 1}, {10**5000: 1}, [1]),
        *({1: bias} for bias in (math.nan, math.inf, 1e31, True, None)),
        dict.fromkeys(range(params.MAX_BIASED_TOKENS + 1), 1),
    ],
    "regex": [5],
    "json_schema": [[1]],
    "choice": ["yes", [1]],
}


def refuses(name, value):
    with pytest.raises(ValueError, match=name):
        SamplingParams(**{name: value})
    with pytest.raises(ValueError, match=name):
        SamplingParams().model_copy(update={name: value})


def test_a_changed_copy_is_what_the_constructor_would_give():
    copy = SamplingParams(seed=1, top_k=3).model_copy(update={"stop": "END", "top_k": 0})
    assert copy == SamplingParams(seed=1, top_k=0, stop=["END"])
    assert copy.model_fields_set == {"seed", "top_k", "stop"}
    refuses("temprature", 0)
    with pytest.raises(ValueError, match="only one of"):
        SamplingParams(regex="a").model_copy(update={"choice": ["b"]})


@pytest.mark.parametrize("name", INVALID)
def test_a_value_that_cannot_work_is_refused_by_name(name):
    for value in INVALID[name]:
        refuses(name, value)


@pytest.mark.parametrize("name", WHOLE + REAL)
def test_a_number_must_be_one(name):
    for value in (True, False, np.True_, math.nan, math.inf, -math.inf, "nan", "many", "", [1], 1j):
        refuses(name, value)
    refuses(name, 1.5 if name in WHOLE else 10**400)


@pytest.mark.parametrize("name", WHOLE + REAL)
def test_a_number_may_come_from_an_array_a_table_or_a_flag(name):
    for value in (np.int64(1), np.uint8(1), np.float32(1), torch.tensor(1), 1.0, "1"):
        kept = getattr(SamplingParams(**{name: value}), name)
        assert kept == 1 and type(kept) is (int if name in WHOLE else float)


def test_no_seed_is_rounded():
    assert SamplingParams(seed=np.int64(2**62 + 1)).seed == 2**62 + 1
    assert SamplingParams(seed=np.uint64(2**64 - 1)).seed == 2**64 - 1


def test_values_that_conflict():
    with pytest.raises(ValueError, match=r"min_tokens \(3\) exceeds max_tokens \(2\)"):
        SamplingParams(min_tokens=3, max_tokens=2)
    with pytest.raises(ValueError, match="only one of regex and choice"):
        SamplingParams(regex="a", choice=["a"])
    with pytest.raises(ValueError, match="did you mean 'max_tokens'"):
        SamplingParams(max_new_tokens=1)


def test_short_forms():
    class Answer(BaseModel):
        value: int

    assert SamplingParams(stop=None, stop_token_ids=None, logit_bias=None) == SamplingParams()
    assert SamplingParams(stop="END").stop == ("END",)
    for ids in (7, np.int64(7), np.array([7]), {7}):
        assert SamplingParams(stop_token_ids=ids).stop_token_ids == (7,)
    assert SamplingParams(logit_bias={"7": 1, np.int64(8): -2}).logit_bias == {7: 1, 8: -2}
    assert SamplingParams(json_schema=Answer).json_schema == Answer.model_json_schema()
    assert SamplingParams(json_schema=True).constrained and not SamplingParams().constrained


def test_params_do_not_change_once_made():
    stop, bias = ["a"], {1: 1}
    made = SamplingParams(stop=stop, logit_bias=bias)
    stop.append("b")
    bias[2] = 2
    assert (made.stop, made.logit_bias) == (("a",), {1: 1})
    with pytest.raises(ValueError, match="frozen"):
        made.temperature = -1
    assert pickle.loads(pickle.dumps(made)) == made


ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.binary(),
    lambda inner: st.lists(inner) | st.dictionaries(st.integers() | st.text(max_size=2), inner),
    max_leaves=4,
)


@given(st.sampled_from(sorted(SamplingParams.model_fields)), ANYTHING)
def test_any_value_is_taken_for_good_or_raises_value_error(name, value):
    try:
        made = SamplingParams(**{name: value})
    except ValueError:
        return
    assert SamplingParams(**dict(made)) == made
