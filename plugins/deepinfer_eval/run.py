"""One run of `deepinfer eval`. Whatever can be wrong without the model is found before it loads."""

from __future__ import annotations

import difflib
import fnmatch
import json
import logging
import random
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import lm_eval
import numpy as np
import yaml
from lm_eval.tasks import TaskManager
from lm_eval.utils import handle_non_serializable, make_table, simple_parse_args_string

from deepinfer_core.api import Settings, SettingsError
from deepinfer_eval.model import DeepinferLM

RANDOM_SEED = 0  # lm-eval's default for Python's generator. Its other seeds are `seed`.

log = logging.getLogger("deepinfer")


def evaluate(
    settings: Settings,
    names: Sequence[str],
    folders: Sequence[Path],
    model_args: str,
    seed: int,
    **options: Any,
) -> dict[str, Any]:
    """`options` are those of `lm_eval.simple_evaluate`."""
    arguments = {"seed": seed, **settings.model_dump(exclude_unset=True, exclude={"model"})}
    arguments |= simple_parse_args_string(model_args)
    # Tasks that make up their own texts count tokens with the tokenizer that this names.
    metadata = {"pretrained": settings.tokenizer or settings.model}
    manager, names = _find(names, folders, metadata)

    # Some tasks shuffle their choices as they load.
    random.seed(RANDOM_SEED)
    np.random.seed(seed)
    tasks = _load(manager, names, options["confirm_run_unsafe_code"])

    with DeepinferLM(settings.model, **arguments) as model:
        results: dict[str, Any] = lm_eval.simple_evaluate(
            model,
            model_args={"pretrained": settings.model},
            tasks=tasks,
            task_manager=manager,
            random_seed=None,
            numpy_random_seed=None,
            torch_random_seed=seed,
            fewshot_random_seed=seed,
            **options,
        )
        stats = model.llm.stats()
    results["config"] |= {"random_seed": RANDOM_SEED, "numpy_seed": seed}
    log.info(
        "%s prompt tokens, of which %s came from the prefix cache; %s generated",
        *(f"{stats[key]:,}" for key in ("prompt_tokens", "cached_tokens", "generated_tokens")),
    )
    return results


def check_writable(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a") if path.exists() else TemporaryFile(dir=path.parent):
            pass
    except OSError as error:
        raise SettingsError(f"cannot write {path}: {error.strerror}") from None


def write(results: dict[str, Any], path: Path) -> None:
    path.write_text(json.dumps(results, indent=2, default=handle_non_serializable) + "\n")


def show(results: dict[str, Any]) -> None:
    print(make_table(results))
    if "groups" in results:
        print(make_table(results, "groups"))


def _find(
    patterns: Sequence[str], folders: Sequence[Path], metadata: dict[str, Any]
) -> tuple[TaskManager, list[str]]:
    if not patterns:
        raise SettingsError("--tasks names no task")
    # lm-eval's own tasks are thousands of files, which take a while to read.
    manager = TaskManager(include_path=list(folders), include_defaults=False, metadata=metadata)
    if not set(patterns) <= set(manager.all_subtasks):
        manager = TaskManager(include_path=list(folders), metadata=metadata)
    names = []
    for pattern in patterns:
        matches = fnmatch.filter(manager.all_tasks, pattern)
        if not matches and not Path(pattern).is_file():
            _check_syntax(folders)
            close = difflib.get_close_matches(pattern.lower(), manager.all_tasks, n=1)
            advice = f"did you mean {close[0]!r}?" if close else "`lm-eval ls tasks` lists them"
            raise SettingsError(f"there is no task {pattern!r}; {advice}")
        names += matches or [pattern]
    return manager, list(dict.fromkeys(names))


def _check_syntax(folders: Sequence[Path]) -> None:
    """lm-eval passes over a file that it cannot read, so its task seems not to exist."""
    for path in (path for folder in folders for path in folder.rglob("*.yaml")):
        try:
            yaml.compose(path.read_bytes())
        except (yaml.YAMLError, OSError) as error:
            raise SettingsError(f"{path} cannot be read as YAML: {error}") from None


def _load(manager: TaskManager, names: list[str], may_run_code: bool) -> list[Any]:
    """Read the tasks' data, and return the outermost groups and the tasks that are in none."""
    try:
        loaded = manager.load(names)
    except Exception as error:  # Of a task's own code, or of the library that fetches its data.
        raise SettingsError(
            f"lm-eval cannot load {', '.join(names)}: {type(error).__name__}: {error}"
        ) from error
    for name, task in loaded["tasks"].items():
        if getattr(task, "MULTIMODAL", False):
            raise SettingsError(f"{name} has images or sound, and deepinfer eval takes only text")
        if getattr(task, "UNSAFE_CODE", False) and not may_run_code:
            raise SettingsError(f"{name} runs the model's code: add --confirm-run-unsafe-code")
    members = {name for children in loaded["group_map"].values() for name in children}
    everything = loaded["groups"] | loaded["tasks"]
    return [each for name, each in everything.items() if name not in members]
