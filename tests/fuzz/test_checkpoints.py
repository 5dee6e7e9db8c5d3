"""A checkpoint with a damaged file still works, or is refused with the cause."""

import json
import shutil
import struct
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import StartupError
from tests.support.fuzzing import damaged_bytes, damaged_data, fuzzed

INDEX, SHARD = "model.safetensors.index.json", "model.safetensors"


@pytest.fixture
def folder(tiny_moe):
    folder = shutil.copytree(tiny_moe, Path("model"))
    names = dict.fromkeys(header_and_data(folder / SHARD)[0], SHARD)
    (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": 1}, "weight_map": names}))
    (folder / "generation_config.json").write_text('{"eos_token_id": [256, 258]}')
    named = {"bos_token": {"content": "<|turn|>"}, "additional_special_tokens": ["<|end2|>"]}
    (folder / "special_tokens_map.json").write_text(json.dumps(named))
    assert works(folder)
    return folder


def header_and_data(path):
    data = path.read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]
    return json.loads(data[8:end]), data[end:]


def works(folder):
    try:
        llm = LLM(
            folder, accelerator="cpu", max_num_seqs=1, kv_cache_tokens=64, plugins={"enabled": []}
        )
    except StartupError as error:
        assert "failed to start" not in str(error), "only a stray exception is reported so"
        return False
    with llm:
        params = SamplingParams(max_tokens=1)
        [chat] = llm.chat([{"role": "user", "content": "Hi"}], params)
        assert chat.outputs or chat.error
        return llm.generate([5, 6], params)[0].outputs


def try_with(path, data):
    sound = path.read_bytes()
    path.write_bytes(data)
    try:
        works(path.parent)
    finally:
        path.write_bytes(sound)


@pytest.mark.parametrize(
    "name",
    [
        INDEX,
        "config.json",
        "generation_config.json",
        "tokenizer_config.json",
        "special_tokens_map.json",
    ],
)
@fuzzed(20)
@given(st.data())
def test_a_json_file(folder, name, data):
    sound = (folder / name).read_bytes()
    values = damaged_data(json.loads(sound)).map(lambda value: json.dumps(value).encode())
    try_with(folder / name, data.draw(values | damaged_bytes(sound)))


def test_half_a_character_in_a_tokens_name_is_refused(folder):
    (folder / "special_tokens_map.json").write_text('{"bos_token": "\\ud800"}')
    assert not works(folder)


@fuzzed(30)
@given(st.data())
def test_the_header_of_a_shard(folder, data):
    def framed(header):
        text = json.dumps(header).encode()
        return struct.pack("<Q", len(text)) + text

    header, tensors = header_and_data(folder / SHARD)
    damaged = data.draw(damaged_data(header).map(framed) | damaged_bytes(framed(header)))
    try_with(folder / SHARD, damaged + tensors)
