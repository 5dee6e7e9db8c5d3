"""An entry that is damaged, or sound but of another size, is a miss."""

import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.engine.kv_transfer.entries import pack_entry, unpack_entry
from tests.deepseek_v41.support import DATA, start
from tests.support.fuzzing import damaged_bytes, fuzzed
from tests.support.ring import write_ring

PROMPT, PARAMS = list(range(10, 60)), SamplingParams(max_tokens=2, seed=0)
STORE = Path("store")


def damage(name, entry, data):
    if data.draw(st.booleans()):
        return data.draw(damaged_bytes(entry))
    payload = bytes(unpack_entry(name, entry))
    resized = data.draw(st.sampled_from([b"", b"\0", payload[1:], payload[:-4], payload * 2]))
    return pack_entry(name, memoryview(resized))


@pytest.fixture(params=["pages", "pages and snapshots"])
def model(request, tiny_llama, install_plugin, tmp_path):
    install_plugin("ring", "tests.support.ring")
    return tiny_llama if request.param == "pages" else write_ring(tmp_path)


@fuzzed(10)
@given(st.data())
def test_files_of_a_store(model, data):
    def run():
        plugins = {"enabled": ["kvstore", "ring"], "kvstore": {"directory": {"path": STORE}}}
        small = {"max_num_seqs": 1, "kv_cache_tokens": 64}
        with LLM(model, accelerator="cpu", batch_invariant=True, plugins=plugins, **small) as llm:
            return llm.generate(PROMPT, PARAMS)[0]

    shutil.rmtree(STORE, ignore_errors=True)
    expected = run().outputs
    path = data.draw(st.sampled_from(sorted(STORE.glob("*/*"))))
    path.write_bytes(damage(path.name, path.read_bytes(), data))
    assert run().outputs == expected
    mended = run()
    assert mended.outputs == expected and mended.num_cached_tokens


@pytest.fixture(scope="module")
def seeing():
    with start(dtype="float32", batch_invariant=True, max_num_seqs=1) as llm:
        image = {"type": "image", "path": str(DATA / "image.png")}
        yield llm.engine, llm.engine.encode_chat([{"role": "user", "content": [image]}])


@fuzzed(4)
@given(st.data())
def test_the_vectors_of_an_image(seeing, data):
    engine, prompt = seeing

    def run(entries):
        # To score the prompt is to take no hit, so the vectors are needed each time.
        engine.submit(
            prompt, SamplingParams(max_tokens=1, seed=0, prompt_logprobs=0), entries=entries
        )
        while not (updates := engine.step()):
            pass
        return updates[0].result.outputs

    [(name, entry)] = engine.export_media(prompt)().items()
    assert run({name: damage(name, entry, data)}) == run({name: entry})
