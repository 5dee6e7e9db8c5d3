"""The command's flags, the order of its stages, and its exit status."""

from __future__ import annotations

import logging
import os
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Annotated

import typer

from deepinfer_batch.columns import Columns
from deepinfer_batch.inputs.formats import Format
from deepinfer_batch.inputs.source import ReadOptions, open_source
from deepinfer_batch.job import Job
from deepinfer_batch.ledger import scratch_database
from deepinfer_batch.outputs.destination import open_destination
from deepinfer_batch.outputs.results import Outcome, Results
from deepinfer_batch.progress import Progress, summary
from deepinfer_batch.provenance import Provenance
from deepinfer_batch.rows import RowParser
from deepinfer_batch.worklist import TABLES, Worklist
from deepinfer_core import start_engine, torchrun_rank
from deepinfer_core.api import RequestError, SamplingParams, Settings, StartupError, frozen_heap
from deepinfer_core.api.openai import RequestParser

log = logging.getLogger("deepinfer")


def batch(
    settings: Settings,
    defaults: SamplingParams,
    inputs: Annotated[
        list[Path],
        typer.Option(
            "--input",
            "--input-file",
            "-i",
            metavar="FILE",
            help="JSON, a prompt a line (.txt), CSV, TSV, Excel or Parquet; or a folder or pattern "
            "of such shards. Repeatable. - is standard input.",
        ),
    ],
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "--output-file",
            "-o",
            metavar="FILE",
            help="The suffix picks .jsonl, .parquet, .csv, .tsv or .xlsx. If it exists, the job "
            "resumes. - is standard output.",
        ),
    ],
    shards: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="More inputs, as a shell makes of -i *.parquet."),
    ] = None,
    template: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="A user's message with columns in it: 'Sum up: {text}'."),
    ] = None,
    system: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="The system message of each row that has none."),
    ] = None,
    chat: Annotated[
        bool | None,
        typer.Option(
            help="Send each short row's prompt as a user's message. "
            "Default: on with --template or --system.",
            show_default=False,
        ),
    ] = None,
    return_token_ids: Annotated[
        bool, typer.Option("--return-token-ids", help="Add token ids to each response.")
    ] = False,
    input_format: Annotated[
        Format | None, typer.Option(help="Default: from each file's first bytes and its suffix.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="Of text that is not UTF-8, -16 or -32.")
    ] = None,
    sheet: Annotated[
        str | None, typer.Option(metavar="NAME", help="The sheet of a workbook, if several fit.")
    ] = None,
) -> None:
    """Answer a file of requests, or a table. Run it again to resume.

    Sampling flags are defaults, which a row's own fields override.

    Exits with 0; 1 if the output holds a failed row; 2 if the job could not start or go on.
    """
    rank = torchrun_rank(settings)
    if rank:  # Only rank 0 touches the files.
        start_engine(settings)  # It serves until rank 0 is done, and then exits.
    if chat is None:
        chat = template is not None or system is not None
    parser = RowParser(RequestParser(defaults, token_ids=return_token_ids), chat, system)
    provenance = Provenance(settings, defaults, {"template": template, "system": system})
    reading = ReadOptions(Columns(template), input_format, encoding, sheet)
    output, *inputs = map(_expand_home, [output, *inputs, *(shards or ())])
    with (
        open_source(inputs, output, reading) as source,
        open_destination(output, source) as (results, publish),
        scratch_database(*TABLES) as ledger,
    ):
        worklist = Worklist(ledger, source, parser, results, provenance)
        if not worklist.total:
            log.warning("%s holds no rows", source.name)
        elif done := worklist.total - worklist.left:
            log.info("%s already answers %d of %d rows", results.name, done, worklist.total)
        # The ranks that torchrun started are waiting for this one, even if nothing is left to do.
        run = _run if worklist.needs_engine or rank == 0 else _fail_malformed_rows
        outcomes = run(worklist, parser, results, provenance)
        source.check_unchanged()
        results.end()
        publish()
    if outcomes[Outcome.FAILED]:
        log.error("%s; each failed row has its error in %s", summary(outcomes), output)
        raise typer.Exit(1)
    log.info("%s", summary(outcomes))


def _run(
    worklist: Worklist, parser: RowParser, results: Results, provenance: Provenance
) -> Counter[Outcome]:
    """Answer what is left, and return the outcomes of the whole output."""
    settings = provenance.settings
    with closing(start_engine(settings)) as engine:
        if parser.chat and not engine.has_chat_format:
            raise StartupError(
                f"--chat needs a chat format, and {settings.model} has none; "
                "give --no-chat to send the prompts as they are"
            )
        outcomes = worklist.settle(engine)
        try:
            with frozen_heap(), Progress(engine, worklist.total, outcomes) as progress:
                Job(engine, parser, results, provenance, progress).run(worklist.pending())
        except KeyboardInterrupt:
            log.info("interrupted; run the same command to resume")
            raise
    return outcomes


def _fail_malformed_rows(
    worklist: Worklist, parser: RowParser, results: Results, _: Provenance
) -> Counter[Outcome]:
    """Only such rows are left, if any, and they need no model."""
    outcomes = worklist.settle(None)
    for row in worklist.pending():
        try:
            parser.parse(row)
        except RequestError as error:
            results.add_error(row.label, str(error))
            results.flush()
            outcomes[Outcome.FAILED] += 1
    return outcomes


def _expand_home(path: Path) -> Path:
    """A shell leaves the ~ of `--input=~/file` alone. Here one that names no user is a name."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
