"""Tasks of each kind over rows with a `question` and an `answer`, as in GSM8K, in local files."""

import json
from importlib.resources import files

import yaml

MEAN = {"aggregation": "mean", "higher_is_better": True}
EXAMPLES = 8


def write_tasks(folder, rows, *, rows_per_text=3):
    """The last `EXAMPLES` rows are the few-shot examples, and the others the questions."""
    rows = [row | _choices(rows, index) for index, row in enumerate(rows)]
    test, train = rows[:-EXAMPLES], rows[-EXAMPLES:]
    texts = [
        {
            "text": "\n".join(
                row["question"] + row["answer"] for row in test[at : at + rows_per_text]
            )
        }
        for at in range(0, len(test), rows_per_text)
    ]
    questions = _data(folder, test=test, train=train)
    tasks = {
        "choices": questions
        | {
            "output_type": "multiple_choice",
            "training_split": "train",
            "doc_to_text": "Question: {{question}}\nAnswer:",
            "doc_to_choice": "choices",
            "doc_to_target": "right",
            "metric_list": [{"metric": "acc", **MEAN}, {"metric": "acc_norm", **MEAN}],
        },
        "perplexity": _data(folder / "texts", test=texts)
        | {
            "output_type": "loglikelihood_rolling",
            "doc_to_text": "",
            "doc_to_target": "text",
            "num_fewshot": 0,
            "metric_list": [{"metric": "bits_per_byte"}],
        },
        # lm-eval's own task, with only its data replaced.
        "local_gsm8k": questions
        | {"include": str(files("lm_eval") / "tasks/gsm8k/gsm8k.yaml"), "tag": []},
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": name, **task}))
    return list(tasks)


def _choices(rows, index):
    """The first line of a row's own answer, and those of the three rows before it."""
    lines = [rows[index - back]["answer"].splitlines()[0] for back in range(4)]
    right = index % len(lines)
    return {"choices": lines[-right:] + lines[:-right], "right": right}


def _data(folder, **splits):
    folder.mkdir(parents=True, exist_ok=True)
    paths = {name: folder / f"{name}.jsonl" for name in splits}
    for name, rows in splits.items():
        paths[name].write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = {name: str(path) for name, path in paths.items()}
    return {
        "dataset_path": "json",
        "dataset_name": None,
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder / "cache")},
        "test_split": "test",
    }
