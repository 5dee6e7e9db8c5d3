"""GRPO with TRL, on rollouts from an engine in the trainer's own process.

The reward is for coming close to the sum of two digits. It runs on a CPU, and needs TRL.
"""

import argparse
import hashlib
import re
from typing import Any

import torch
from datasets import Dataset
from torch.nn.utils.rnn import pad_sequence
from transformers import PrinterCallback
from trl import GRPOConfig, GRPOTrainer

from deepinfer_core import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_TOKENS = 3


def closeness(completion: str, answer: int) -> float:
    """1 for the right sum, a tenth less for each that it is off by, and 0 for no number."""
    number = re.match(r" ?(\d+)", completion)
    return max(0, 1 - abs(int(number[1]) - answer) / 10) if number else 0


class Rollouts:
    """TRL calls it before each step, with each prompt once for each rollout that it wants."""

    def __init__(self, model: str, seed: int) -> None:
        self.llm = LLM(model, batch_invariant=True, max_model_len=64)
        self.llm.sleep(level=2)
        self.seed = seed

    def __call__(self, prompts: list[str], trainer: GRPOTrainer) -> dict[str, Any]:
        self.llm.update_weights(trainer.model.state_dict())
        self.llm.wake_up()
        first_seed = (self.seed << 32) + trainer.state.global_step * len(prompts)
        seeds = range(first_seed, first_seed + len(prompts))
        params = [SamplingParams(max_tokens=MAX_TOKENS, seed=seed) for seed in seeds]
        results = self.llm.generate(prompts, params, use_tqdm=False)
        self.llm.sleep(level=2)  # The device is the trainer's until the next rollouts.

        self.last = {
            "prompt_ids": [result.prompt_token_ids for result in results],
            "completion_ids": [result.outputs[0].token_ids for result in results],
            "logprobs": [result.outputs[0].token_logprobs for result in results],
        }
        self.gap = logprob_gap(trainer.model, *self.last.values())
        return self.last

    def reward(self, completions: list[str], answer: list[int], **more: Any) -> list[float]:
        """Score the rollouts, and print a line of the curve."""
        rewards = list(map(closeness, completions, answer))
        digest = hashlib.sha256(repr(self.last).encode()).hexdigest()[:8]
        print(
            f"step {more['trainer_state'].global_step:3}  "
            f"reward {sum(rewards) / len(rewards):.3f}  gap {self.gap:.1e}  rollouts {digest}",
            flush=True,
        )
        return rewards


@torch.no_grad()
def logprob_gap(
    model: Any, prompts: list[list[int]], completions: list[list[int]], ours: list[list[float]]
) -> float:
    """Return by how much, at most, the trainer's log-probability of a token differs from ours."""
    texts = [torch.tensor(p + c) for p, c in zip(prompts, completions, strict=True)]
    batch = pad_sequence(texts, batch_first=True).to(model.device)
    logprobs = model(batch[:, :-1]).logits.float().log_softmax(-1)
    theirs = logprobs.gather(2, batch[:, 1:, None])[..., 0].tolist()
    return max(
        abs(one - other)
        for prompt, row, own in zip(prompts, theirs, ours, strict=True)
        for one, other in zip(row[len(prompt) - 1 :], own, strict=False)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    sums = [{"prompt": f"{a} + {b} =", "answer": a + b} for a in range(10) for b in range(10)]
    rollouts = Rollouts(arguments.model, arguments.seed)
    config = GRPOConfig(
        max_steps=arguments.steps,
        seed=arguments.seed,
        learning_rate=1e-5,
        lr_scheduler_type="constant",
        per_device_train_batch_size=32,
        num_generations=4,
        max_completion_length=MAX_TOKENS,
        model_init_kwargs={"dtype": torch.float32},
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
        activation_checkpointing=False,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = GRPOTrainer(
        arguments.model, rollouts.reward, config, Dataset.from_list(sums), rollout_func=rollouts
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()


if __name__ == "__main__":
    main()
