import json
import shutil
import subprocess
import sys

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from deepinfer_core.api import RequestError, StartupError
from deepinfer_core.text import Tokenizer


@given(st.text(st.characters(codec="utf-8", exclude_characters="<▁")))
def test_the_bytes_of_a_texts_tokens_are_the_text(byte_tokenizer, piece_tokenizer, text):
    def spelled(tokenizer, text):
        return b"".join(map(tokenizer.token_bytes, tokenizer.encode(text)))

    assert spelled(byte_tokenizer, text) == text.encode()
    assert spelled(piece_tokenizer, "a" + text) == b" a" + text.encode()


def test_spellings_cover_every_byte_and_leave_special_and_unused_ids_empty(
    byte_tokenizer, piece_tokenizer
):
    for tokenizer in (byte_tokenizer, piece_tokenizer):
        spellings = tokenizer.spellings(300)
        assert len(spellings) == 300
        assert {bytes([byte]) for byte in range(256)} <= set(spellings)
        assert spellings[tokenizer.end_token_id] == spellings[299] == b""
    assert byte_tokenizer.token_bytes(byte_tokenizer.token_id("<think>")) == b"<think>"
    assert byte_tokenizer.token_id("no such token") is None


def test_a_raw_prompt_gets_the_start_token_and_no_saved_truncation_or_padding(piece_tokenizer):
    word = piece_tokenizer.token_id("▁ab")
    assert piece_tokenizer.encode("ab ab ab ab ab</s>") == [1, *[word] * 5, 2]


def test_a_lone_surrogate_is_refused(byte_tokenizer):
    with pytest.raises(RequestError, match=r"surrogate, U\+D83D"):
        byte_tokenizer.encode("a\ud83d")


def test_a_token_that_only_the_config_calls_special_adds_no_text(byte_folder, tmp_path):
    shutil.copy(byte_folder / "tokenizer.json", tmp_path)
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"eos_token": "<|User|>"}))
    tokenizer = Tokenizer.load(tmp_path)
    assert tokenizer.encode("<|User|>") == [tokenizer.end_token_id]
    assert tokenizer.token_bytes(tokenizer.end_token_id) == b""


def test_a_folder_may_have_no_tokenizer(tmp_path):
    assert Tokenizer.load(tmp_path) is None


@pytest.mark.parametrize("name", ["tokenizer.json", "tokenizer_config.json"])
def test_a_malformed_file_is_named(byte_folder, tmp_path, name):
    shutil.copytree(byte_folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_text("{")
    with pytest.raises(StartupError, match=name):
        Tokenizer.load(tmp_path)


def test_an_unknown_decoder_is_named(byte_folder, tmp_path):
    backend = tokenizers.Tokenizer.from_file(str(byte_folder / "tokenizer.json"))
    backend.decoder = tokenizers.decoders.CTC()
    backend.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(StartupError, match="CTC"):
        Tokenizer.load(tmp_path)


def test_text_and_opening_a_checkpoint_need_no_torch():
    code = (
        "import sys, deepinfer_core.text, deepinfer_core.loader.checkpoint;"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
