import pytest

from tests.eval.tasks import write_tasks

ROWS = [
    {
        "question": f"Ann has {a} pears and {b} figs. How many fruits is that?",
        "answer": f"{a} + {b} = {a + b}.\n#### {a + b}",
    }
    for a, b in zip(range(3, 15), range(40, 4, -3), strict=True)
]


@pytest.fixture(scope="session")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    write_tasks(folder, ROWS)
    return folder


@pytest.fixture(autouse=True)
def quick_and_offline(monkeypatch):
    # lm-eval runs `pip list` for its results, and `datasets` reports each load to the Hub.
    monkeypatch.setattr("lm_eval.evaluator.add_env_info", lambda results: None)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
