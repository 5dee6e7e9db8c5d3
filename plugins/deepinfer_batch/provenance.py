"""All that can change an answer, besides the row itself. Each result records it.

Later releases compare these records, so the way in which a value is written must not change.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from deepinfer_core.api import Engine, Message, Result, SamplingParams, Settings
from deepinfer_core.api.openai import Request

Facts = dict[str, Any]

# A setting counts unless it is listed here, so a new one errs on the safe side.
SAME_ANSWER = {
    # These decide how fast an answer comes, and at most its rounding.
    "accelerator",
    "async_scheduling",
    "context_parallel_size",
    "data_parallel_size",
    "enable_prefix_caching",
    "enforce_eager",
    "eplb_interval",
    "eplb_min_gain",
    "gpu_memory_utilization",
    "max_num_batched_tokens",
    "max_num_seqs",
    "num_redundant_experts",
    "rank_timeout",
    "resident_experts_gb",
    "self_check",
    "tensor_parallel_size",
    "plugins.enabled",
    "plugins.kvstore",
    "plugins.serve",
    "plugins.spec",
    "plugins.structured.compile_timeout",
    # The model's identity covers these.
    "adapter",
    "chat_template",
    "hf_overrides",
    "load_format",
    "model",
    "revision",
    "tokenizer",
    # These matter only to a row that reaches them, and each row records its length.
    "kv_cache_tokens",
    "max_model_len",
}
_OF_CONSTRAINTS = "plugins.structured."
DIGEST_LENGTH = 12
# A longer value is recorded as its digest.
MAX_VALUE_LENGTH = 40
MAX_PATH_LENGTH = 4096


def identify_model(settings: Settings) -> dict[str, str]:
    from deepinfer_core.loader import identify_model  # Help should not wait for its libraries.

    return identify_model(settings)


def room(engine: Engine) -> int:
    """Return the most tokens that a prompt and its output can have in this run."""
    settings = engine.settings
    assert settings.max_model_len and settings.kv_cache_tokens
    return min(settings.max_model_len, settings.kv_cache_tokens + 1)


class Provenance:
    """What this run was asked for. `started` adds what its engine made of that."""

    def __init__(self, settings: Settings, defaults: SamplingParams, flags: Facts) -> None:
        """`flags` are those that shape every row's prompt."""
        self.settings = settings
        self._flags = {name: _digest(value) for name, value in flags.items() if value is not None}
        self._defaults, self._default_facts = defaults, _param_facts(defaults)
        asked = _setting_facts(settings)
        self._of_constraints = {k: v for k, v in asked.items() if k.startswith(_OF_CONSTRAINTS)}
        self._asked = self._resolved = _without(asked, self._of_constraints)
        self._engine: Engine | None = None
        self._unread: list[str] = []

    def started(self, engine: Engine) -> None:
        self._engine = engine
        self._model = _shortened(engine.model_identity)
        self._unread = _of_other_models(engine)
        resolved = _setting_facts(engine.settings)
        self._resolved = _without(resolved, [*self._of_constraints, *self._unread])

    def record(self, request: Request, result: Result) -> Facts:
        assert self._engine
        record = self._of_chats if request.messages is not None else self._of_completions
        prompt, max_tokens = len(result.prompt_token_ids), request.params.max_tokens
        length = prompt + max(len(output.token_ids) for output in result.outputs)
        record = record | {"request": self.of_request(request), "length": length}
        if (
            room(self._engine) <= length < self._engine.architecture.max_positions
            and length - prompt != max_tokens
            and any(output.finish_reason == "length" for output in result.outputs)
        ):
            record["out_of_room"] = True
        return record

    def of_request(self, request: Request) -> Facts:
        params = request.params
        facts = self._flags | (
            self._default_facts if params is self._defaults else _param_facts(params)
        )
        if request.messages is not None:
            facts["chat"] = True
            if images := _image_digests(request.messages):
                facts["image files"] = _digest(images)
        if request.token_ids:
            facts["return_token_ids"] = True
        return facts | self._of_constraints if params.constrained else facts

    def differences(self, earlier: Mapping[str, Any]) -> list[str]:
        """Compare the engine of an earlier result with what is known of this one so far."""
        model = earlier.get("model", {})
        found = [f"other {_PARTS.get(k, k)}" for k in model if model[k] != self._model.get(k)]
        settings = earlier.get("settings", {})
        if self._engine is None:
            settings = _without(settings, self._left_open)
        found += compare(settings, _without(self._resolved, earlier.get("unread", ())))
        # Bits are promised only on one kind of chip and build, and to a user who asks for them.
        if self._engine and self.settings.batch_invariant and not found:
            found += compare(earlier.get("build", {}), self._build)
        return found

    def leaves_open(self, earlier: Mapping[str, Any]) -> bool:
        """Whether only an engine can tell if an earlier result is one that this run could give."""
        given = _without(earlier.get("settings", {}), earlier.get("automatic", ()))
        return not self._left_open.isdisjoint(given)

    @cached_property
    def _left_open(self) -> set[str]:
        """A plugin may fill in its settings from the checkpoint, whatever their defaults say."""
        unset = self.settings.declared.keys() - self.settings.model_fields_set
        return unset | {name for name, value in self.settings if value in (None, "auto")}

    @cached_property
    def _model(self) -> dict[str, str]:
        return _shortened(identify_model(self.settings))

    @cached_property
    def _build(self) -> Facts:
        assert self._engine
        chip = self._engine.platform.description.partition(", threads")[0]
        return {"chip": chip, "deepinfer": version("deepinfer"), "torch": version("torch")}

    @cached_property
    def _of_chats(self) -> Facts:
        automatic = list(_without(self._resolved, self._asked))
        record = {"model": self._model, "settings": self._resolved, "automatic": automatic}
        if self._unread:  # So that a rerun need not load the model to learn of them.
            record["unread"] = self._unread
        return record | {"build": self._build} if self._resolved.get("batch_invariant") else record

    @cached_property
    def _of_completions(self) -> Facts:
        return self._of_chats | {"model": _without(self._model, ["chat_template"])}


_PARTS = {
    "config": "values in config.json",
    "tokenizer": "tokenizer files",
    "chat_template": "chat template files",
    "generation_config": "end tokens in generation_config.json",
    "adapter": "adapter weights",
}


def compare(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Name each difference, in words that can follow "was answered with"."""

    def show(facts: Mapping[str, Any], name: str) -> str:
        return json.dumps(facts[name]) if name in facts else "unset"

    def describe(name: str) -> str:
        if all(str(facts.get(name)).startswith("#") for facts in (earlier, now)):
            return f"other content in {name}"
        flag = f" (--{name.replace('_', '-')})" if "_" in name and "." not in name else ""
        return f"{name}{flag} {show(earlier, name)}, which is now {show(now, name)}"

    return [describe(name) for name in {**earlier, **now} if earlier.get(name) != now.get(name)]


def _notes(settings: Settings, name: str) -> Mapping[str, Any]:
    """Return what a plugin says of a setting that it declares."""
    field = type(settings).model_fields.get(name)
    return field.json_schema_extra if field and isinstance(field.json_schema_extra, dict) else {}


def _of_other_models(engine: Engine) -> list[str]:
    settings, ours = engine.settings, type(engine.architecture).__name__
    return [
        name for name in settings.declared if _notes(settings, name).get("read_by", ours) != ours
    ]


def _setting_facts(settings: Settings) -> Facts:
    def is_like_the_default(name: str, value: Any) -> bool:
        """A field may list the values that all give one answer."""
        alike = _notes(settings, name).get("same_answer", ())
        return value in alike and type(settings).model_fields[name].default in alike

    def leaves(table: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in table.items():
            if (name := prefix + key) in SAME_ANSWER or is_like_the_default(name, value):
                continue
            if isinstance(value, dict):
                yield from leaves(value, f"{name}.")
            elif prefix.startswith("plugins."):  # It may be a secret, and is text if from a flag.
                yield name, _digest(value if isinstance(value, str) else json.dumps(value))
            else:
                yield name, _short(value)

    return dict(leaves(settings.model_dump(mode="json", exclude_defaults=True), ""))


def _param_facts(params: SamplingParams) -> Facts:
    return {name: _short(value) for name, value in params.model_dump(exclude_defaults=True).items()}


def _image_digests(messages: Sequence[Message]) -> list[str]:
    """A row holds only the path of an image file, whose content may change."""
    contents = (message.get("content") for message in messages)
    parts = (part for content in contents if isinstance(content, list) for part in content)
    digests = []
    for part in parts:
        match part:
            case (
                {"image_url": {"url": str() as name} | (str() as name)}
                | {"image": str() as name}
                | {"url": str() as name}
                | {"path": str() as name}
            ) if len(name) <= MAX_PATH_LENGTH:
                path = Path(unquote(name[7:]) if name.startswith("file:///") else name)
                with suppress(OSError, ValueError):
                    if path.is_file():
                        with path.open("rb") as file:
                            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return digests


def _short(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = json.dumps(value)
    return json.loads(text) if len(text) <= MAX_VALUE_LENGTH and "{" not in text else _digest(value)


def _digest(value: Any) -> str:
    return "#" + hashlib.sha256(json.dumps(value).encode()).hexdigest()[:DIGEST_LENGTH]


def _shortened(digests: Mapping[str, str]) -> dict[str, str]:
    return {name: digest[:DIGEST_LENGTH] for name, digest in digests.items()}


def _without(facts: Mapping[str, Any], names: Any) -> Facts:
    return {name: value for name, value in facts.items() if name not in names}
