import json

import pytest
import yaml
from lm_eval.tasks import TaskManager

from deepinfer_core.cli import main

pytestmark = pytest.mark.usefixtures("bare_environment")


@pytest.fixture
def command(tasks, capsys, monkeypatch):
    # Reading the index of lm-eval's own tasks would take most of the time.
    monkeypatch.setattr(
        "deepinfer_eval.run.TaskManager",
        lambda **given: TaskManager(**given | {"include_defaults": False}),
    )

    def run(model, flags, *more):
        words = ["--model", model, "--accelerator", "cpu", "--include-path", tasks, *more]
        status = main(["eval", *map(str, words), *flags.split()])
        return status, *capsys.readouterr()

    return run


def test_tasks_and_groups_are_scored_and_written(command, tiny_llama, tmp_path):
    metrics = [{"metric": "acc", "weight_by_size": True}]
    group = {"group": "both", "task": ["choices"], "aggregate_metric_list": metrics}
    (tmp_path / "both.yaml").write_text(yaml.safe_dump(group))
    flags = "--tasks both,perplex*,local_gsm8k --num-fewshot 1 --limit 2 --kv-cache-tokens 2048"
    flags += " --gen-kwargs max_gen_toks=4 --model-args max_length=400 --log-samples -o to/r.json"
    status, out, err = command(tiny_llama, flags, "--include-path", tmp_path)
    assert status == 0, err

    results = json.loads((tmp_path / "to/r.json").read_text())
    assert set(results["results"]) == {"both", "choices", "perplexity", "local_gsm8k"}
    assert results["n-shot"]["choices"] == 1 and results["max_length"] == 400
    assert len(results["samples"]["choices"]) == 2
    assert results["config"]["model_identity"]["weights"]
    assert "bits_per_byte" in out and "Groups" in out
    assert "came from the prefix cache" in err


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--tasks choises", "did you mean 'choices'?"),
        ("--tasks ,", "names no task"),
        ("--tasks choices --limit 0", "positive"),
        ("--tasks choices --log-samples", "add -o"),
        ("--tasks choices -o file/results.json", "cannot write"),
        ("--tasks torn --include-path torn", "torn.yaml cannot be read as YAML"),
        ("--tasks lost.yaml", "nowhere.jsonl"),
        ("--tasks unsafe.yaml", "--confirm-run-unsafe-code"),
    ],
)
def test_mistakes_are_found_before_the_model_loads(command, tasks, tmp_path, flags, message):
    (tmp_path / "file").touch()
    (tmp_path / "torn").mkdir()
    (tmp_path / "torn/torn.yaml").write_text("task: [torn")
    task = yaml.safe_load((tasks / "choices.yaml").read_text())
    lost = task | {"dataset_kwargs": {"data_files": {"test": "nowhere.jsonl"}}}
    (tmp_path / "lost.yaml").write_text(yaml.safe_dump(lost))
    (tmp_path / "unsafe.yaml").write_text(yaml.safe_dump(task | {"unsafe_code": True}))
    status, _, err = command(tmp_path / "no-model", flags)
    assert status == 2 and message in err
