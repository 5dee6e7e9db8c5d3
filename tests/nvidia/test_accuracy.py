"""In bfloat16 on the GPU, we are as close to float32 as transformers' own bfloat16 is."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file

from deepinfer_core import LLM, SamplingParams
from deepinfer_core.api import Settings
from deepinfer_core.engine.startup.resolver import Resolver
from deepinfer_core.loader.checkpoint import Checkpoint
from tests.support import SMOLLM2, outside_data

pytestmark = pytest.mark.gpu

ALLOWED_RATIO = 1.5
CUT_FOLDER = Path(__file__).parents[2] / "build" / "smollm2-cut"
CUT_LAYERS, CUT_VOCABULARY = 4, 4096


def cut_of_smollm2():
    """Return the first layers and tokens of the trained model, small enough to copy anywhere."""
    if not (CUT_FOLDER / "config.json").exists():
        CUT_FOLDER.mkdir(parents=True, exist_ok=True)
        tensors = {
            name: tensor[:CUT_VOCABULARY].clone() if "embed" in name else tensor
            for name, tensor in load_file(hf_hub_download(SMOLLM2, "model.safetensors")).items()
            if "layers" not in name or int(name.split(".")[2]) < CUT_LAYERS
        }
        save_file(tensors, CUT_FOLDER / "model.safetensors")
        config = json.loads(Path(hf_hub_download(SMOLLM2, "config.json")).read_text())
        config |= {"num_hidden_layers": CUT_LAYERS, "vocab_size": CUT_VOCABULARY}
        (CUT_FOLDER / "config.json").write_text(json.dumps(config))
    return CUT_FOLDER


def load_oracle(folder, *, dummy, accelerator):
    """Return transformers' model in bfloat16, with the very weights that the engine loads."""
    resolver, checkpoint = (
        Resolver(Settings(accelerator=accelerator)),
        Checkpoint.open(str(folder)),
    )
    specs = resolver.architecture(checkpoint).tensors()
    weights = checkpoint.weights(
        specs, platform=resolver.platform, dtype=torch.bfloat16, dummy=dummy
    )
    config = transformers.AutoConfig.from_pretrained(folder)
    oracle, report = getattr(transformers, config.architectures[0]).from_pretrained(
        None,
        config=config,
        state_dict={name: weights.load(name) for name in specs},
        dtype=torch.bfloat16,
        device_map=None if accelerator == "cpu" else "cuda",
        output_loading_info=True,
    )
    assert not report["missing_keys"]
    return oracle


def compare(folder, *, dummy, accelerator="nvidia", lengths=(5, 70, 333, 600)):
    """Return the RMS error in log-probabilities of transformers and of us, in each of our modes."""
    vocab_size = json.loads((folder / "config.json").read_text())["vocab_size"]
    generator = torch.Generator().manual_seed(0)
    prompts = [torch.randint(vocab_size, (n,), generator=generator).tolist() for n in lengths]
    params = SamplingParams(max_tokens=16, seed=0, ignore_eos=True, logprobs=-1)
    runs = {}
    for invariant in (False, True):
        with LLM(
            folder,
            accelerator=accelerator,
            dtype="bfloat16",
            batch_invariant=invariant,
            load_format="dummy" if dummy else "safetensors",
            kv_cache_tokens=4096,
        ) as llm:
            runs[invariant] = llm.generate(prompts, params)

    oracle = load_oracle(folder, dummy=dummy, accelerator=accelerator)

    @torch.inference_mode()
    def logprobs(results):
        sequences = [each.prompt_token_ids + each.outputs[0].token_ids[:-1] for each in results]
        logits = [oracle(torch.tensor([ids], device=oracle.device)).logits for ids in sequences]
        return torch.cat([each[0, -16:].float().log_softmax(-1).cpu() for each in logits])

    theirs = {invariant: logprobs(results) for invariant, results in runs.items()}
    oracle.float()
    errors = {}
    for invariant, results in runs.items():
        exact = logprobs(results)
        ours = torch.empty_like(exact)
        tops = [top for result in results for top in result.outputs[0].top_logprobs]
        for row, top in zip(ours, tops, strict=True):
            row[list(top)] = torch.tensor(list(top.values()))
        errors[invariant] = [(x - exact).square().mean().sqrt() for x in (theirs[invariant], ours)]
    return errors


@pytest.mark.parametrize("model", ["smollm2-cut", "granite-3.1-1b-a400m", "llama-3.1-8b"])
def test_bfloat16_is_as_close_as_transformers(model):
    trained = model == "smollm2-cut"
    folder = cut_of_smollm2() if trained else outside_data(f"peers/models/{model}")
    for invariant, (theirs, ours) in compare(folder, dummy=not trained).items():
        print(f"{model}, {invariant=}: RMS error {ours:.5f}, transformers' {theirs:.5f}")
        assert ours <= ALLOWED_RATIO * theirs
