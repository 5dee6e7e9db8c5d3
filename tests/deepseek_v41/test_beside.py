"""The shared expert may start before the router."""

from unittest.mock import Mock

import torch

from deepinfer_core.layers import moe
from tests.deepseek_v41.support import OneSequence, by_hand, prompt


def test_each_start_is_awaited_once_and_changes_no_bit(monkeypatch):
    ids, joins = prompt("len2").token_ids, []

    def beside(work):
        joins.append(Mock(return_value=work()))
        return joins[-1]

    with by_hand() as model:
        expected = OneSequence(model).logits(ids)
        monkeypatch.setattr(model.platform, "beside", beside)
        assert torch.equal(OneSequence(model).logits(ids), expected)
        assert [join.call_count for join in joins] == [1] * len(model.layers)

        monkeypatch.setattr(moe, "MAX_TOKENS_BESIDE", len(ids) - 1)
        OneSequence(model).logits(ids)
        assert len(joins) == len(model.layers)
