"""The flags of `deepinfer eval`. They have the names of lm-eval's own."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from deepinfer_core.api import Settings, SettingsError


def evaluate(
    settings: Settings,
    tasks: Annotated[
        str, typer.Option(metavar="A,B", help="Tasks, groups, tags, patterns or YAML files.")
    ],
    include_path: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", exists=True, file_okay=False, help="A folder of more tasks."),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", dir_okay=False, help="Write lm-eval's results, as JSON."),
    ] = None,
    log_samples: Annotated[
        bool, typer.Option("--log-samples", help="Put each prompt and answer in the results.")
    ] = False,
    num_fewshot: Annotated[
        int | None, typer.Option(min=0, help="Examples before each question. Default: the task's.")
    ] = None,
    limit: Annotated[
        float | None,
        typer.Option(help="Take this many of each task's questions or, below 1, this share."),
    ] = None,
    apply_chat_template: Annotated[
        bool, typer.Option("--apply-chat-template", help="Put prompts in the model's chat format.")
    ] = False,
    fewshot_as_multiturn: Annotated[
        bool, typer.Option(help="In the chat format, give each example turns of its own.")
    ] = True,
    system_instruction: Annotated[
        str | None, typer.Option(metavar="TEXT", help="The system prompt.")
    ] = None,
    gen_kwargs: Annotated[
        str | None,
        typer.Option(metavar="K=V,...", help="Replace these of the tasks' generation_kwargs."),
    ] = None,
    model_args: Annotated[
        str,
        typer.Option(metavar="K=V,...", help="The arguments of DeepinferLM, such as max_length."),
    ] = "",
    seed: Annotated[
        int, typer.Option(min=0, max=2**32 - 1, help="Picks the examples, and seeds sampling.")
    ] = 1234,
    confirm_run_unsafe_code: Annotated[
        bool,
        typer.Option("--confirm-run-unsafe-code", help="Allow tasks that run the model's code."),
    ] = False,
) -> None:
    """Run lm-eval's tasks on a model."""
    if limit is not None and not 0 < limit < float("inf"):
        raise SettingsError(f"--limit must be a positive number, not {limit:g}")
    if log_samples and output is None:
        raise SettingsError("--log-samples needs a file to write them to: add -o")
    # lm-eval takes seconds to import, and every command loads this module.
    from deepinfer_eval import run

    if output is not None:
        run.check_writable(output)
    results = run.evaluate(
        settings,
        [name.strip() for name in tasks.split(",") if name.strip()],
        include_path or [],
        model_args,
        seed,
        log_samples=log_samples,
        num_fewshot=num_fewshot,
        limit=limit,
        apply_chat_template=apply_chat_template,
        fewshot_as_multiturn=fewshot_as_multiturn,
        system_instruction=system_instruction,
        gen_kwargs=gen_kwargs,
        confirm_run_unsafe_code=confirm_run_unsafe_code,
    )
    if output is not None:
        run.write(results, output)
    run.show(results)
