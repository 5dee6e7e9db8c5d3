import torch
import transformers

from deepinfer_core import LLM, SamplingParams


def test_it_gives_the_scores_of_transformers(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 200, "hidden_size": 96, "intermediate_size": 80}
    counts = {"num_hidden_layers": 3, "num_attention_heads": 6, "num_key_value_heads": 2}
    oracle = transformers.Olmo2ForCausalLM(transformers.Olmo2Config(**sizes, **counts)).eval()
    for name, parameter in oracle.named_parameters():  # Gains of exactly 1 would hide mistakes.
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.15)
    oracle.save_pretrained(tmp_path)

    # The prompt is longer than a step, so it goes through chunked prefill.
    prompt = torch.randint(200, (50,)).tolist()
    with LLM(tmp_path, dtype="float32", max_num_batched_tokens=32) as llm:
        [result] = llm.generate(prompt, SamplingParams(max_tokens=8, temperature=0))
    [output] = result.outputs

    logits = oracle(torch.tensor([prompt + output.token_ids[:-1]])).logits[0, len(prompt) - 1 :]
    logprobs, token_ids = logits.log_softmax(dim=-1).max(dim=-1)
    assert output.token_ids == token_ids.tolist()
    torch.testing.assert_close(torch.tensor(output.token_logprobs), logprobs, atol=2e-3, rtol=0)
