"""The parts of `LLM` that scripts written for vLLM call beside `generate`."""

import re
import sys
from types import SimpleNamespace

import pytest
import transformers

from deepinfer_core import SamplingParams

PARAMS = SamplingParams(max_tokens=5, ignore_eos=True, seed=1)
PROMPT = list(range(40))
CHAT = [{"role": "user", "content": "Héllo"}, {"role": "assistant", "content": "Hi"}]


@pytest.fixture
def llm(tiny_llama, start):
    return start(tiny_llama, batch_invariant=True)


@pytest.mark.parametrize(("terminal", "use_tqdm"), [(True, True), (True, False), (False, True)])
def test_a_progress_bar_shows_only_on_a_terminal(llm, monkeypatch, capsys, terminal, use_tqdm):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    llm.generate([PROMPT, "", "a"], PARAMS, use_tqdm=use_tqdm)
    llm.chat(CHAT[:1], PARAMS, use_tqdm=use_tqdm)
    printed = capsys.readouterr()
    shown = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", printed.err)
    assert not printed.out
    if terminal and use_tqdm:
        assert re.search(r"3/3 [1-9][\d,]* tokens/s in, [1-9][\d,]* out", shown) and "1/1" in shown
        assert "0 finished, 2 cut off at the length limit, 1 failed" in shown
    else:
        assert not shown


def test_a_notebook_needs_no_widgets_for_it(llm, monkeypatch):
    shown = []

    def display(thing, display_id=False):
        shown.append(thing._repr_mimebundle_((), ())["text/plain"])
        return SimpleNamespace(update=display)

    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display))
    llm.generate([PROMPT, "a"], PARAMS)
    assert "0/2" in shown[0] and "2/2" in shown[-2] and "2 cut off" in shown[-1]


def test_a_reset_empties_the_prefix_cache_and_spares_open_streams(llm):
    [expected] = llm.generate(PROMPT, PARAMS)
    assert llm.generate(PROMPT, PARAMS)[0].num_cached_tokens == 32
    assert llm.reset_prefix_cache()
    assert llm.generate(PROMPT, PARAMS) == [expected] and expected.num_cached_tokens == 0

    token_ids = []
    for delta in llm.stream(PROMPT, PARAMS):
        token_ids += delta.token_ids
        if len(token_ids) == 2:
            llm.reset_prefix_cache()
    assert token_ids == expected.outputs[0].token_ids


def test_the_tokenizer_answers_as_transformers_does(llm, tiny_llama):
    ours = llm.get_tokenizer()
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tiny_llama)
    ids = theirs.encode("a é<|end|>")
    calls = [
        lambda t: t.encode("a é<|end|>"),
        lambda t: (t.decode(ids), t.decode(ids, skip_special_tokens=True), t.decode(97)),
        lambda t: (t("a é").input_ids, t(["a", "bc"], add_special_tokens=False)["input_ids"]),
        lambda t: t.batch_decode([ids, ids[:1]]),
        lambda t: (len(t), t.get_vocab(), t.eos_token, t.eos_token_id, t.pad_token_id),
        lambda t: (t.convert_tokens_to_ids("<|turn|>"), t.convert_ids_to_tokens(ids)),
        lambda t: t.apply_chat_template(CHAT, tokenize=False),
        lambda t: t.apply_chat_template([CHAT[:1]] * 2, tokenize=False, add_generation_prompt=True),
    ]
    assert [call(ours) for call in calls] == [call(theirs) for call in calls]
    prompt = ours.apply_chat_template(CHAT[:1], add_generation_prompt=True)
    assert prompt == llm.chat(CHAT[:1], PARAMS)[0].prompt_token_ids
    with pytest.raises(TypeError, match="return_tensors needs transformers"):
        ours.apply_chat_template(CHAT, return_tensors="pt")
