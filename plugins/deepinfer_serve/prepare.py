"""From a job to a prompt: in the engine's process if it is small, and otherwise in a helper."""

from __future__ import annotations

import hashlib
import pickle
from array import array
from dataclasses import dataclass

import msgspec

from deepinfer_core.api import Prompt, PromptCodec, SamplingParams
from deepinfer_serve import wire
from deepinfer_serve.apis.call import PARSER, parse_object
from deepinfer_serve.images import inline
from deepinfer_serve.served import ServedModel


@dataclass(frozen=True)
class Prepared:
    prompt: Prompt
    params: SamplingParams


@dataclass(frozen=True)
class Pickled:
    """A `Prepared` on its way from a helper to the engine, through the server."""

    data: bytes
    prompt_tokens: int


def prepare(encoder: PromptCodec, job: wire.Job) -> Prepared | wire.Measured | wire.Answered:
    """A job that needs no more than the tokenizer is answered here."""
    body = parse_object(job.body)
    if job.task == "detokenize":
        return wire.Answered(msgspec.json.encode(encoder.decode(body.get("tokens", ()))))
    if job.seed is not None and body.get("seed") is None:
        body["seed"] = job.seed
    request = PARSER.parse(job.url, body)
    inline(request.messages or [], job.images)
    prompt = request.encode(encoder).salted(job.client)
    if job.task == "tokenize":
        return wire.Answered(msgspec.json.encode(list(prompt.token_ids)))
    return measure(prompt) if job.task == "measure" else Prepared(prompt, request.params)


def prepare_in_helper(model: ServedModel, job: wire.Job) -> Pickled | wire.Measured | wire.Answered:
    outcome = prepare(model.encoder, job)
    if not isinstance(outcome, Prepared):
        return outcome
    model.check_length(length := len(outcome.prompt.token_ids))
    return Pickled(pickle.dumps(outcome), length)


def measure(prompt: Prompt) -> wire.Measured:
    chain, blocks = hashlib.blake2b(prompt.cache_salt.encode(), digest_size=8), []
    for end in range(wire.BLOCK_TOKENS, len(prompt.token_ids) + 1, wire.BLOCK_TOKENS):
        start = end - wire.BLOCK_TOKENS
        chain.update(array("q", prompt.token_ids[start:end]))
        chain.update(b"".join(media.digest for media in prompt.media if start <= media.start < end))
        blocks.append(int.from_bytes(chain.digest()))
    image_tokens = sum(media.length for media in prompt.media)
    return wire.Measured(len(prompt.token_ids), image_tokens, blocks)
