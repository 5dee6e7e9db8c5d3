"""A LoRA adapter as PEFT saves it, and what it changes in a model's tensors."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, Field, PositiveInt, ValidationError, model_validator

from deepinfer_core.api import StartupError, TensorPart, TensorSpec
from deepinfer_core.api.record import explain
from deepinfer_core.loader import names
from deepinfer_core.loader.files import read_json
from deepinfer_core.loader.folder import ADAPTER_CONFIG, Folder
from deepinfer_core.loader.hashes import digest
from deepinfer_core.loader.shards import FLOATS, Shards, Stored, mismatch, report

if TYPE_CHECKING:
    from torch import Tensor

ADAPTER_WEIGHTS = "adapter_model.safetensors"

# These keys matter only to training, or say what the adapter's tensors show anyway.
_INERT_KEYS = {
    "auto_mapping",
    "bias",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "megatron_core",
    "modules_to_save",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
    "target_modules",
    "unsloth_fixed",
}
_COPY = re.compile(r"\.(?:modules_to_save|original_module)\.")
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:A\.weight|embedding_A)")
# PEFT's name for the embedding and the head, whose rows tell the size of the vocabulary.
_BY_TOKEN = ("embed_tokens.weight", "lm_head.weight")


class LoraConfig(BaseModel, frozen=True, extra="allow", allow_inf_nan=False):
    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], PositiveInt] = Field(default_factory=dict)
    alpha_pattern: dict[re.Pattern[str], float] = Field(default_factory=dict)
    target_parameters: tuple[str, ...] = ()
    init_lora_weights: bool | str = True

    @model_validator(mode="before")
    @classmethod
    def _refuse_other_kinds(cls, raw: dict[str, Any]) -> dict[str, Any]:
        given = {key: value for key, value in raw.items() if value is not None}
        if (kind := given.get("peft_type", "LORA")) != "LORA":
            raise ValueError(f"peft_type {kind!r} is not supported, only LORA")
        for key in given.keys() - cls.model_fields.keys() - _INERT_KEYS:
            if given[key]:
                raise ValueError(f"{key} is not supported")
        start = given.get("init_lora_weights", True)
        if start not in (True, False, "gaussian", "eva", "orthogonal", "nora"):
            raise ValueError(f"init_lora_weights = {start!r} is not supported: it alters the base")
        return given

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        def first(patterns: Mapping[re.Pattern[str], Any], default: Any) -> Any:
            fits = (v for p, v in patterns.items() if re.match(rf"(.*\.)?({p.pattern})$", module))
            return next(fits, default)

        rank, alpha = first(self.rank_pattern, self.r), first(self.alpha_pattern, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


@dataclass(frozen=True)
class LowRankUpdate:
    """Adds `scale` times B A, from its row `first_row` on. A stack's rows follow one another."""

    a: Stored
    b: Stored
    scale: float
    experts: int
    transposed: bool
    """The update of an embedding, or of a matrix stored as [in, out], is (B A) transposed."""
    first_row: int

    def stacks(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Return the factors as [experts, rows, rank] and [experts, rank, columns]."""
        if self.transposed:
            return a.T[None], b.T[None]
        left = b.unflatten(1, (-1, self.experts)).permute(2, 0, 1).contiguous()
        return left, a.unflatten(0, (self.experts, -1))


class Adapter:
    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        if not folder.has(ADAPTER_CONFIG):
            raise StartupError(f"adapter: {folder.name!r} has no {ADAPTER_CONFIG}")
        try:
            self.config = LoraConfig.model_validate(read_json(folder.path / ADAPTER_CONFIG))
        except ValidationError as error:
            raise StartupError(
                f"{folder.path / ADAPTER_CONFIG}: {explain(error)}. Any adapter can be run after"
                " PEFT's merge_and_unload()"
            ) from None
        if folder.has("adapter_model.bin") and not folder.has(ADAPTER_WEIGHTS):
            raise StartupError(
                f"{folder.name} has no {ADAPTER_WEIGHTS}. Pickled weights (adapter_model.bin) are"
                " never loaded, because they can run code"
            )
        folder.fetch([ADAPTER_WEIGHTS])
        stored, faults = Shards(folder, (ADAPTER_WEIGHTS,)).read_headers([ADAPTER_WEIGHTS])
        report(folder.name, [f"{file} {fault}" for file, fault in faults.items()])
        if not stored:
            raise StartupError(f"{folder.name}: {ADAPTER_WEIGHTS} holds no tensor")
        self._tensors = {
            _plain(name): tensor
            for name, tensor in stored.items()
            # Beside an embedding PEFT may save its wrapper's two copies too, and reads neither.
            if not (_COPY.search(name) and _COPY.sub(".", name) in stored)
        }

    def base_model(self) -> tuple[str, str | None]:
        """Return the name and the revision of the model that it was trained on."""
        if not self.config.base_model_name_or_path:
            raise StartupError(f"{ADAPTER_CONFIG} has no base_model_name_or_path")
        return self.config.base_model_name_or_path, self.config.revision

    def content(self) -> str:
        """Return a digest of all that decides its effect."""
        config = self.config
        patterns = [
            [(pattern.pattern, value) for pattern, value in patterns.items()]
            for patterns in (config.rank_pattern, config.alpha_pattern)
        ]
        numbers = [config.r, float(config.lora_alpha), config.use_rslora, patterns]
        return digest([self.folder.hashes([ADAPTER_WEIGHTS]), numbers])

    def overrides(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """An adapter for which tokens were added brings a larger embedding with it."""
        if isinstance(text := config.get("text_config"), dict):
            config = text
        for name, tensor in self._tensors.items():
            match tensor.shape:
                case [int(rows), _] if name.endswith(_BY_TOKEN):
                    return {} if rows == config.get("vocab_size", rows) else {"vocab_size": rows}
        return {}

    def changes(
        self, specs: Mapping[str, TensorSpec]
    ) -> tuple[dict[str, Stored], dict[str, LowRankUpdate]]:
        """Return the tensors that it replaces, and those that it adds to."""
        problems: list[str] = []
        replaced, whole = {}, names.find(specs, self._tensors)
        for name, part in whole.items():
            if wrong := mismatch(self._tensors[part.name], part.shape, specs[name].dtype):
                problems.append(f"tensor {part.name} {wrong}")
            else:
                replaced[name] = self._tensors[part.name].skip(part.start)

        pairs = dict(self._pairs(specs))
        updates: dict[str, LowRankUpdate] = {}
        used: set[str] = set()
        for name, part in names.find(specs, pairs).items():
            used.update(pairs[part.name])
            try:
                updates[name] = self._update(specs[name], part, *pairs[part.name])
            except ValueError as problem:
                problems.append(str(problem))
        for name in names.unused(self._tensors.keys() - used, whole):
            problems.append(f"the model has no place for tensor {name}")
        report(str(self.folder.path / ADAPTER_WEIGHTS), sorted(set(problems)))
        return replaced, updates

    def _pairs(self, specs: Mapping[str, TensorSpec]) -> Iterator[tuple[str, tuple[str, str]]]:
        """Yield the name of each tensor that has an update, with the names of its A and B."""
        # The factors of a module's stacks of experts do not name them, so the shapes must tell.
        stacks = {
            (part.name.rpartition(".")[0], part.shape[1], part.shape[2]): part.name
            for spec in specs.values()
            for part in spec.also
            if len(part.shape) == 3
        }
        for a in self._tensors:
            if factor := _FACTOR.fullmatch(a):
                b = "B".join(a.rsplit("A", 1))
                module = factor["module"].replace(".base_layer", "")
                match self._tensors[a].shape, b in self._tensors and self._tensors[b].shape:
                    case [_, int(columns)], [int(rows), _]:
                        yield stacks.get((module, rows, columns), f"{module}.weight"), (a, b)
                    case _, [*_]:
                        yield f"{module}.weight", (a, b)

    def _update(self, spec: TensorSpec, target: TensorPart, a: str, b: str) -> LowRankUpdate:
        if spec.dtype and spec.dtype not in FLOATS:
            raise ValueError(f"{target.name} is quantised, so nothing can be merged into it")
        if len(target.shape) not in (2, 3):
            raise ValueError(f"{target.name} is not a matrix")
        *stack, rows, columns = target.shape
        # A pattern is matched against a module's name, or a parameter's if that was the target.
        targeted = any(f".{target.name}".endswith(f".{p}") for p in self.config.target_parameters)
        key = target.name if targeted else target.name.removesuffix(".weight")
        rank, scale = self.config.rank_and_scale(key)
        experts, transposed = math.prod(stack), spec.transposed or a.endswith("embedding_A")
        inputs, outputs = (rows, columns) if transposed else (columns, rows)
        for name, shape in ((a, (rank * experts, inputs)), (b, (outputs, rank * experts))):
            if wrong := mismatch(self._tensors[name], shape):
                raise ValueError(f"tensor {name} {wrong}")
        factors = self._tensors[a], self._tensors[b]
        return LowRankUpdate(*factors, scale, experts, transposed, target.start // columns)


def _plain(name: str) -> str:
    """PEFT wraps the model, and each module that it adapts."""
    name = names.unwrap(names.unwrap(name).removeprefix("base_model.model."))
    return name if ".lora_" in name else name.replace(".base_layer.", ".")
