"""However a tokenizer's files spell its added tokens, the ids are those of transformers."""

import pytest
import transformers

from deepinfer_core.api import StartupError
from deepinfer_core.text import Tokenizer
from tests.checkpoint.oracle import edit_json
from tests.support.checkpoints import FIRST_WORD, TURN, write_tokenizer

CONFIG, SPECIAL, ADDED = "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
TEXT = "a <|user|> b <|turn|> c<x> <y>d <|end2|>"
NEW, NEXT = str(FIRST_WORD), str(FIRST_WORD + 1)

SPELLINGS = {
    "only in the config": {
        CONFIG: {
            "added_tokens_decoder": {
                NEXT: {"content": "<x>", "special": False, "rstrip": True},
                NEW: {"content": "<|user|>", "special": True},
            }
        }
    },
    "matched otherwise": {
        CONFIG: {
            "added_tokens_decoder": {TURN: {"content": "<|turn|>", "special": True, "lstrip": True}}
        }
    },
    "in the older file": {ADDED: {"<x>": FIRST_WORD + 1, "<|user|>": FIRST_WORD, "<|turn|>": TURN}},
    "named": {CONFIG: {"pad_token": "<x>", "bos_token": "<y>", "image_token": "<|user|>"}},
    "named, with flags": {
        CONFIG: {"pad_token": {"__type": "AddedToken", "content": "<y>", "lstrip": True}}
    },
    "additional": {CONFIG: {"additional_special_tokens": ["<|user|>", "<y>"]}},
    "extra": {CONFIG: {"extra_special_tokens": ["<y>", "<|user|>"]}},
    "extra, by name": {CONFIG: {"extra_special_tokens": {"user_token": "<|user|>"}}},
    "in the map": {SPECIAL: {"eos_token": "<|end2|>", "pad_token": {"content": "<x>"}}},
    "in the map, as a list": {SPECIAL: {"additional_special_tokens": ["<x>"]}},
    "in files that are not read": {
        CONFIG: {"added_tokens_decoder": {}},
        SPECIAL: {"eos_token": "<|end2|>"},
        ADDED: {"<x>": FIRST_WORD},
    },
    "flags for an older class": {CONFIG: {"bos_token": "<|turn|>", "add_bos_token": True}},
}


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_ids_are_those_of_transformers(spelling, saved_again, tmp_path):
    write_tokenizer(tmp_path)
    for file, values in SPELLINGS[spelling].items():
        edit_json(tmp_path / file, **values)
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    if saved_again:
        theirs.save_pretrained(tmp_path := tmp_path / "again")
    ours = Tokenizer.load(tmp_path)
    assert (ids := ours.encode(TEXT)) == theirs.encode(TEXT)
    assert ours.end_token_id == theirs.eos_token_id
    assert b"".join(map(ours.token_bytes, ids)).decode() == theirs.decode(
        ids, skip_special_tokens=True
    )


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"added_tokens_decoder": {TURN: {"content": "<x>"}}}, "gives '<x>' the id 257"),
        ({"added_tokens_decoder": {"290": {"content": "<x>"}}}, "gives '<x>' the id 290"),
        ({"added_tokens_decoder": {NEW: "<x>"}}, "added_tokens_decoder.259"),
        ({"split_special_tokens": True}, "split_special_tokens"),
    ],
)
def test_files_that_cannot_be_followed_are_refused(values, cause, tmp_path):
    write_tokenizer(tmp_path)
    edit_json(tmp_path / CONFIG, **values)
    with pytest.raises(StartupError, match=cause):
        Tokenizer.load(tmp_path)
