"""`DeepinferLM` beside lm-eval's transformers backend."""

import json

import lm_eval
import pytest
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from tokenizers import Tokenizer, processors

from deepinfer_core import LLM
from deepinfer_core.api import RequestError, SettingsError
from deepinfer_eval.model import DeepinferLM
from tests.support.checkpoints import TURN, write_checkpoint

CONTEXT = 192  # The texts, and the prompts with examples, are longer.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokenizer begins a text with a token, which its chat template writes too."""
    folder = tmp_path_factory.mktemp("model")
    write_checkpoint(
        folder, "Qwen3ForCausalLM", model_type="qwen3", max_position_embeddings=CONTEXT
    )
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<|turn|> $A", special_tokens=[("<|turn|>", TURN)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config |= {"bos_token": "<|turn|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def ours(folder):
    with DeepinferLM(folder, device="cpu", dtype="float32", kv_cache_tokens=4096) as model:
        yield model


@pytest.fixture(scope="module")
def theirs(folder):
    model = HFLM(str(folder), device="cpu", dtype="float32")
    model.get_model_info = dict  # It would ask the Hub about the folder.
    return model


def evaluate(model, tasks, name, **options):
    manager = TaskManager(include_path=tasks, include_defaults=False)
    return lm_eval.simple_evaluate(
        model, tasks=[name], task_manager=manager, bootstrap_iters=0, **options
    )


def instances(*arguments):
    return [Instance("", {}, each, index) for index, each in enumerate(arguments)]


CHAT = {"apply_chat_template": True, "system_instruction": "Add."}


@pytest.mark.parametrize(
    "name, options",
    [
        ("choices", {}),
        ("choices", {"num_fewshot": 3}),
        ("choices", {"num_fewshot": 1, **CHAT}),
        ("perplexity", {}),
        ("local_gsm8k", {"num_fewshot": 0, "gen_kwargs": {"max_gen_toks": 16}}),
        ("local_gsm8k", {"num_fewshot": 2, "gen_kwargs": {"max_gen_toks": 16}, **CHAT}),
    ],
)
def test_results_equal_those_of_transformers(ours, theirs, tasks, name, options):
    got, expected = (evaluate(model, tasks, name, **options) for model in (ours, theirs))
    assert got["results"][name] == pytest.approx(expected["results"][name], abs=1e-5)
    assert len(got["samples"][name]) >= 2
    for sample, wanted in zip(got["samples"][name], expected["samples"][name], strict=True):
        assert sample["arguments"] == wanted["arguments"]
        for [answer], [right] in zip(sample["resps"], wanted["resps"], strict=True):
            assert answer and answer == pytest.approx(right, abs=2e-3)


def test_the_choices_of_a_question_share_its_context(ours):
    context = "A context of some pages, which only one choice computes. Go on:"
    before = ours.llm.stats()["cached_tokens"]
    ours.loglikelihood(instances(*[(context, choice) for choice in ("a", " one", " two", " six")]))
    assert len(ours.tok_encode(context)) == 64
    assert ours.llm.stats()["cached_tokens"] - before == 3 * 48


def test_odd_pairs_and_greedy_continuations(ours, theirs):
    pairs = [("", "No context"), ("Ends in a space ", "here"), ("x", "y" * CONTEXT)]
    # Of all that can follow a context, one is greedy; it may not be a whole character.
    pairs += [(start, chr(code)) for start in "abc" for code in range(33, 127)]
    got, expected = (model.loglikelihood(instances(*pairs)) for model in (ours, theirs))
    assert [greedy for _, greedy in got] == [greedy for _, greedy in expected]
    assert {greedy for _, greedy in got} == {True, False}
    assert [score for score, _ in got] == pytest.approx([score for score, _ in expected], rel=1e-5)
    assert ours.loglikelihood(instances(("Nothing follows", ""))) == [(0, True)]
    assert ours.loglikelihood_rolling([]) == []


def test_an_answer_ends_at_a_stop_string(ours, theirs):
    [whole] = ours.generate_until(instances(("Go", {"max_gen_toks": 40})))
    stop = next(letter for letter in whole[3:] if letter.isascii())
    requests = instances(("Go", {"max_gen_toks": 40, "until": [stop, ""]}))
    before = ours.llm.stats()["generated_tokens"]
    assert ours.generate_until(requests) == [whole.split(stop)[0]]
    assert ours.llm.stats()["generated_tokens"] - before < 40
    thinker = DeepinferLM(ours.llm, think_end_token=stop)
    assert thinker.generate_until(requests) == [whole.split(stop)[-1].lstrip()]


def test_repeats_are_different_samples_and_a_seed_gives_them_again(ours):
    requests = instances(*[("Go", {"max_gen_toks": 8, "do_sample": True})] * 3)
    first, again, other = (
        DeepinferLM(ours.llm, seed=seed).generate_until(requests) for seed in (1, 1, 9)
    )
    assert first == again and len({*first, *other}) == 6


@pytest.mark.parametrize(
    "asked, message",
    [({"num_beams": 4}, "num_beams"), ({"max_gen_toks": CONTEXT}, "no room for a prompt")],
)
def test_what_cannot_be_generated_is_refused(ours, asked, message):
    with pytest.raises(RequestError, match=message):
        ours.generate_until(instances(("Go", {"max_gen_toks": 4} | asked)))


def test_wrong_arguments_are_refused(ours, folder):
    with pytest.raises(SettingsError, match="2 to 192"):
        DeepinferLM(ours.llm, max_length=CONTEXT + 1)
    with pytest.raises(SettingsError, match="dtype cannot be set"):
        DeepinferLM(ours.llm, dtype="bfloat16")
    with pytest.raises(SettingsError, match="CUDA_VISIBLE_DEVICES"):
        DeepinferLM(folder, device="cuda:3")


def test_an_engine_that_reports_other_scores_gives_no_likelihoods(folder):
    """After the bias that forces it, the last token's processed log-probability is 0."""
    settings = {"device": "cpu", "kv_cache_tokens": 48, "logprobs_mode": "processed_logprobs"}
    with DeepinferLM(folder, **settings) as lm, pytest.raises(SettingsError, match="raw_logprobs"):
        lm.loglikelihood(instances(("Some", " words")))


def test_a_cache_smaller_than_the_context_bounds_the_windows(folder, theirs, caplog):
    requests = instances(("Some words. " * 9,))
    with LLM(folder, accelerator="cpu", dtype="float32", kv_cache_tokens=48) as llm:
        got = DeepinferLM(llm).loglikelihood_rolling(requests)
        DeepinferLM(llm).loglikelihood(instances(("long " * 20, "x")))
    short = HFLM(theirs.model, tokenizer=theirs.tokenizer, max_length=48)
    assert got == pytest.approx(short.loglikelihood_rolling(requests), rel=1e-5)
    assert "1 of 1 prompts lose their beginning" in caplog.text


def test_lm_eval_builds_it_by_name(folder, tasks):
    arguments = f"pretrained={folder},kv_cache_tokens=1024"
    results = evaluate(
        "deepinfer", tasks, "choices", model_args=arguments, device="cpu", batch_size="auto"
    )
    assert results["config"]["settings"]["kv_cache_tokens"] == 1024
