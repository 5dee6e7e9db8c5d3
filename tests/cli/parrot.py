"""An engine without a model, for testing what surrounds one. Run it to get a CLI without torch."""

import hashlib
import math
import os
import sys
import time
from types import SimpleNamespace

from deepinfer_batch import provenance
from deepinfer_core.api import Output, Prompt, RequestError, Result, Update
from deepinfer_core.cli import main

STARTUP = "deepinfer_core.engine.startup.load"


def identify_model(settings):
    """A parrot's name is its weights, whatever folder it lies in."""
    weights = hashlib.sha256(settings.model.rpartition("/")[2].encode()).hexdigest()
    return {"weights": weights, "chat_template": os.environ.get("PARROT_TEMPLATE", "")}


class DeepseekV41(SimpleNamespace):
    """Under this name, a parrot counts as reading that model's settings."""


class Parrot:
    """Tokens are bytes. It repeats the prompt, a token a step, and returns it whole."""

    has_chat_format = True
    architecture = DeepseekV41(max_positions=4096, vocab_size=256)
    platform = SimpleNamespace(description="perch, threads: 1")

    def __init__(self, settings):
        defaults = {"max_num_seqs": 4, "max_num_batched_tokens": 2048, "max_model_len": 2048}
        defaults |= {"kv_cache_tokens": 1 << 20, "dtype": "float32"}
        unset = [key for key in defaults if getattr(settings, key) in (None, "auto")]
        self.settings = settings.model_copy(update={key: defaults[key] for key in unset})
        self.model_identity = identify_model(settings)
        self.open = {}
        self.submitted = 0
        self.last = None
        self.closed = False

    def encode(self, prompt, *, offsets=False):
        return Prompt(list(prompt.encode() if isinstance(prompt, str) else prompt))

    def encode_chat(self, messages, *, tools=None, options=None, **about_tools):
        self.chat = messages, tools, options
        return self.encode(f"<{messages[-1]['content']}>")

    def token_bytes(self, token_id):
        return bytes([token_id])

    def submit(self, prompt, params, *, stream=False):
        limit = min(self.settings.max_model_len, self.settings.kv_cache_tokens + 1)
        if (room := limit - len(prompt.token_ids)) <= 0:
            raise RequestError("the prompt is too long")
        self.submitted += 1
        self.last = params
        tokens = prompt.token_ids[: params.max_tokens][:room]
        self.open[self.submitted] = SimpleNamespace(
            prompt=prompt.token_ids, tokens=tokens, params=params, steps=len(tokens)
        )
        return self.submitted

    def step(self):
        while self.submitted - len(self.open) >= float(os.environ.get("PARROT_HANGS_AT", "inf")):
            time.sleep(0.01)
        updates = []
        for request_id, request in list(self.open.items())[: self.settings.max_num_seqs]:
            request.steps -= 1
            if request.steps <= 0:
                updates.append(Update(request_id, result=result(self.open.pop(request_id))))
        return updates

    def stats(self):
        return {"prompt_tokens": 0, "generated_tokens": 0}

    def close(self):
        self.closed = True


def result(request):
    tokens, params = request.tokens, request.params
    if params.regex == "(":
        return Result(error="the regex does not compile")

    def top(token, count):
        return dict([(token, -0.5), *((other, -math.inf) for other in range(1, count))][:count])

    outputs = [
        Output(
            index,
            bytes(tokens).decode(errors="replace"),
            token_ids=tokens,
            token_logprobs=[-0.5] * len(tokens),
            top_logprobs=params.logprobs and [top(token, params.logprobs) for token in tokens],
            finish_reason="stop" if tokens == request.prompt else "length",
        )
        for index in range(params.n)
    ]
    scores = None
    if params.prompt_logprobs is not None:
        rest = request.prompt[1:]
        scores = [None, *({**top(t, params.prompt_logprobs), t: -math.inf} for t in rest)]
    return Result(request.prompt, outputs, scores, seed=params.seed or 42)


if __name__ == "__main__":
    sys.modules[STARTUP] = SimpleNamespace(load_engine=Parrot)
    provenance.identify_model = identify_model
    sys.exit(main())
