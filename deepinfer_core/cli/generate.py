"""`deepinfer generate`."""

from __future__ import annotations

import io
import json
import logging
import sys
import time
import uuid
from contextlib import closing
from typing import Annotated

import typer

from deepinfer_core.api import Engine, Output, RequestError, Result, SamplingParams, Settings
from deepinfer_core.api.openai import Request, Responder
from deepinfer_core.start import start_engine

log = logging.getLogger("deepinfer")


def generate(
    settings: Settings,
    params: SamplingParams,
    prompt: Annotated[str, typer.Argument(help="The prompt, or - to read standard input.")],
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the text, without the model's chat format.")
    ] = False,
    as_json: Annotated[
        bool,
        typer.Option(
            "--json", help="Print an OpenAI response with token ids. Log-probabilities imply it."
        ),
    ] = False,
) -> None:
    """Stream one reply."""
    text = _read(prompt)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may write what the locale cannot.
        sys.stdout.reconfigure(errors="backslashreplace")
    as_json = as_json or params.logprobs is not None or params.prompt_logprobs is not None

    with closing(start_engine(settings)) as engine:
        if engine.has_chat_format and not raw:
            request = Request(params, messages=[{"role": "user", "content": text}], token_ids=True)
        else:
            request = Request(params, prompt=text, token_ids=True)
        started = time.monotonic()
        engine.submit(request.encode(engine), params, stream=not as_json)
        result = _stream_first_output(engine)
        seconds = time.monotonic() - started
        if result.error is not None:
            raise RequestError(result.error)
        if as_json:
            responder = Responder(engine.settings.model, engine.token_bytes)
            print(json.dumps(responder.body(request, result, uuid.uuid4().hex)))
        else:
            print()
            for output in result.outputs[1:]:
                print(f"--- output {output.index + 1} of {params.n}")
                _show(output)
                print()
    tokens = sum(len(output.token_ids) for output in result.outputs)
    endings = "/".join(sorted({str(output.finish_reason) for output in result.outputs}))
    sys.stdout.flush()
    log.info(
        "%d tokens, %.1f tokens/s, %s, seed %s", tokens, tokens / seconds, endings, result.seed
    )


def _read(prompt: str) -> str:
    try:
        if prompt == "-":
            data = sys.stdin.buffer.read()
            return data.decode(json.detect_encoding(data))
        return prompt.encode().decode()  # Python smuggles undecodable arguments in as surrogates.
    except UnicodeError:
        raise RequestError("the prompt is not valid UTF-8") from None


def _stream_first_output(engine: Engine) -> Result:
    while True:
        for update in engine.step():
            if update.delta is not None and update.delta.index == 0:
                _show(update.delta)
            if update.result is not None:
                return update.result


def _show(output: Output) -> None:
    """Reasoning goes to stderr, so that a pipe gets the answer alone."""
    if output.reasoning:
        typer.secho(output.reasoning, dim=True, nl=False, err=True)
    print(output.text, *map(json.dumps, output.tool_calls), sep="\n", end="", flush=True)
