"""The command's flags, the order of its stages, and its exit status."""

from __future__ import annotations

import logging
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from deepinfer_batch.job import Job
from deepinfer_batch.output import OutputFile, open_output
from deepinfer_batch.plan import Plan
from deepinfer_batch.progress import Progress
from deepinfer_batch.reader import InputFile, open_input
from deepinfer_batch.rows import RowParser, read_rows
from deepinfer_core import start_engine, torchrun_rank
from deepinfer_core.api import SamplingParams, Settings, StartupError
from deepinfer_core.api.openai import RequestParser
from deepinfer_core.config import expand_home

log = logging.getLogger("deepinfer")


def batch(
    settings: Settings,
    defaults: SamplingParams,
    input_path: Annotated[
        Path,
        typer.Option(
            "--input",
            "--input-file",
            "-i",
            metavar="FILE",
            help="JSON lines, a JSON array, or a .txt with a prompt a line. - is standard input.",
        ),
    ],
    output_path: Annotated[
        Path,
        typer.Option(
            "--output",
            "--output-file",
            "-o",
            metavar="FILE",
            help="Results as JSON lines. If it exists, the job resumes. - is standard output.",
        ),
    ],
    chat: Annotated[
        bool, typer.Option("--chat", help="Send each short row's prompt as a user's message.")
    ] = False,
    return_token_ids: Annotated[
        bool, typer.Option("--return-token-ids", help="Add token ids to each response.")
    ] = False,
) -> None:
    """Answer a file of requests. Run it again to resume.

    Sampling flags are defaults, which a row's own fields override.

    Exits with 0; 1 if the output holds a failed row; 2 if the job could not start or go on.
    """
    rank = torchrun_rank(settings)
    if rank:  # Only rank 0 touches the files.
        start_engine(settings)  # It serves until rank 0 is done, and then exits.
    input_path, output_path = map(expand_home, (input_path, output_path))
    parser = RowParser(RequestParser(defaults, token_ids=return_token_ids), chat)
    with open_input(input_path) as source, open_output(output_path, source) as output:
        plan = Plan(source, parser, settings.model)
        plan.resume(output)
        if not plan.total:
            log.warning("%s holds no rows", source.name)
        elif done := plan.total - plan.left:
            log.info("%s already answers %d of %d rows", output.name, done, plan.total)
        output.flush()  # Both files have passed, so a half-written last line may now go.
        runs = plan.left or rank == 0  # Ranks that torchrun started are waiting for this one.
        failed = _run(settings, parser, source, output, plan) if runs else plan.failed
    if failed:
        log.error("%d of %d rows failed; each has an error in %s", failed, plan.total, output.name)
        raise typer.Exit(1)


def _run(
    settings: Settings, parser: RowParser, source: InputFile, output: OutputFile, plan: Plan
) -> int:
    """Answer what is left, and return the number of failed rows in the whole output."""
    with closing(start_engine(settings)) as engine:
        if parser.chat and not engine.has_chat_format:
            raise StartupError(f"--chat needs a chat format, and {settings.model} has none")
        rows = (row for row in read_rows(source) if plan.take(row.label))
        progress = Progress(
            engine, total=plan.total, done=plan.total - plan.left, failed=plan.failed
        )
        try:
            with progress:
                Job(engine, parser, output, progress).run(rows)
        except KeyboardInterrupt:
            log.info("interrupted; run the same command to resume")
            raise
    if plan.left:
        raise StartupError(f"{source.name} lost {plan.left} rows while the job ran")
    return progress.failed
