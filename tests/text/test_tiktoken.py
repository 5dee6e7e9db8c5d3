"""Kimi's tiktoken.model gives the ids that tiktoken gives."""

import base64
import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import Settings, StartupError
from deepinfer_core.loader import identify_model
from deepinfer_core.text import Tokenizer
from deepinfer_models import kimi_tokenizer
from deepinfer_models.plugin import deepinfer_tiktoken_rules
from tests.support.checkpoints import write_checkpoint

tiktoken = pytest.importorskip("tiktoken")

PIECES = ["a", "b", "A", "'S", "'ll", " ", "\n", "1", "漢", "é", "か", "."]
AUTO_MAP = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}


def random_ranks(count, seed=0):
    """Ranks in no order of length, so that many tokens have several splits and some have none."""
    rng = random.Random(seed)
    words = ("".join(rng.choices(PIECES[: rng.choice([2, 12])], k=5)).encode() for _ in range(999))
    tokens = [bytes([byte]) for byte in range(256)] + [w[: rng.randint(2, 6)] for w in words]
    return {token: rank for rank, token in enumerate([*dict.fromkeys(tokens)][:count])}


def write(folder, ranks, auto_map=AUTO_MAP):
    lines = (f"{base64.b64encode(token).decode()} {rank}\r\n" for token, rank in ranks.items())
    (folder / "tiktoken.model").write_text("".join(lines))
    added = {
        len(ranks) + 1: {"content": "[EOS]", "special": True},
        len(ranks) + 5: {"content": "<think>", "special": False},
    }
    config = {"added_tokens_decoder": added, "eos_token": "[EOS]", "auto_map": auto_map}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def load(folder):
    def find_rules(config):
        return next((offer.build() for offer in deepinfer_tiktoken_rules(config)), None)

    return Tokenizer.load(folder, find_rules)


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    ranks = random_ranks(600)
    special = {"[EOS]": len(ranks) + 1, "<think>": len(ranks) + 5}
    theirs = tiktoken.Encoding(
        "", pat_str=kimi_tokenizer.WORDS, mergeable_ranks=ranks, special_tokens=special
    )
    return load(write(tmp_path_factory.mktemp("kimi"), ranks)), theirs


@settings(max_examples=300)
@given(st.lists(st.sampled_from([*PIECES, "ab", "aab", "bba", "[EOS]", "<think>"]), min_size=9))
def test_the_ids_are_those_of_tiktoken(both, pieces):
    (ours, theirs), text = both, "".join(pieces)
    ids = ours.encode(text)
    assert ids == theirs.encode(text, allowed_special="all")
    assert b"".join(map(ours.token_bytes, ids)) == text.replace("[EOS]", "").encode()


def test_han_characters_cases_and_digits_are_split_as_kimi_splits_them(both):
    backend = both[0].backend
    words = backend.pre_tokenizer.pre_tokenize_str("漢字かaB I'LL 12345 漢\n\n  x")
    expected = ["漢字", "かa", "B", " I'LL", " ", "123", "45", " ", "漢", "\n\n", " ", " x"]
    assert [backend.decoder.decode([word]) for word, _ in words] == expected


def test_an_engine_reads_it_and_its_identity_covers_it(tmp_path):
    (write_checkpoint(tmp_path, "LlamaForCausalLM") / "tokenizer.json").unlink()
    settings = Settings(model=str(write(tmp_path, random_ranks(280))))
    before = identify_model(settings)["tokenizer"]
    with LLM(tmp_path, accelerator="cpu", tokenizer=f"{tmp_path}/.") as llm:
        [result] = llm.generate("c[EOS]", SamplingParams(max_tokens=1))
    assert result.prompt_token_ids == [ord("c"), 281]
    write(tmp_path, random_ranks(280, seed=1))
    assert identify_model(settings)["tokenizer"] != before


@pytest.mark.parametrize(
    ("line", "auto_map", "cause"),
    [
        ("", {"AutoTokenizer": ["other.TikTokenTokenizer"]}, "no plugin knows this tokenizer"),
        ("version https://git-lfs", AUTO_MAP, "line 257 is not a Base64 token"),
        ("YWI= 300", AUTO_MAP, "ids from 0 with no gap"),
        ("YWFh" * 400 + " 256", AUTO_MAP, "more than 1,024 bytes"),
    ],
)
def test_a_file_that_cannot_be_read_rightly_is_refused(tmp_path, line, auto_map, cause):
    with (write(tmp_path, random_ranks(256), auto_map) / "tiktoken.model").open("a") as file:
        file.write(line)
    with pytest.raises(StartupError, match=cause):
        load(tmp_path)
