"""Sends requests to an engine in a seeded muddle, and holds each answer to the expected one."""

from __future__ import annotations

import itertools
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import NamedTuple

from deepinfer_core.api import Engine, Result, Settings
from deepinfer_core.cli.verify.cases import Case, Cases
from deepinfer_core.start import start_engine

MIN_VISITS = 8
INTERRUPTED_STEPS = range(2, 12)


@dataclass(frozen=True)
class Finding:
    difference: str | None
    """The first that was found."""
    counts: Counter[str]
    """The engine's `stats`, and what was seen between its steps."""


class _Visit(NamedTuple):
    case: Case
    arrival: int = 0
    abort: int | None = None
    """Like `arrival`, the step before which it happens."""
    resumes: bool = False
    """After the abort it is handed over, as if to another engine."""


def _sleep(engine: Engine) -> None:
    engine.sleep()
    engine.wake_up()


def _update(engine: Engine) -> None:
    engine.update_weights(engine.settings.model)


def _deep_sleep(engine: Engine) -> None:
    engine.sleep(level=2)
    _update(engine)
    engine.wake_up()


# What a trainer does between two steps, by the name of its counter.
INTERRUPTIONS: Mapping[str, Callable[[Engine], None]] = {
    "sleeps": _sleep,
    "weight_updates": _update,
    "deep_sleeps": _deep_sleep,
}
# The engine starts with random weights and caches a prompt. Only an update gives it the model's.
NEW_WEIGHTS = "new_weights"
TRAINING = (*INTERRUPTIONS, NEW_WEIGHTS)


def play(settings: Settings, cases: Cases, seed: int, training: Sequence[str] = ()) -> Finding:
    """Each interruption in `training` happens once, while the last wave's requests are open."""
    counts: Counter[str] = Counter()
    interruptions = [name for name in training if name in INTERRUPTIONS]
    if NEW_WEIGHTS in training:
        settings = settings.model_copy(update={"load_format": "dummy"})
    with closing(start_engine(settings)) as engine:
        if NEW_WEIGHTS in training:
            for case, result in _run(engine, [_Visit(cases.opening[0])], {}, Counter()):
                counts[NEW_WEIGHTS] += not result.error and case.difference(result) is not None
            _update(engine)
        rng = random.Random(f"traffic {seed}")
        *first, last = _waves(cases, engine.settings, rng)
        steps = rng.sample(INTERRUPTED_STEPS, len(interruptions))
        answers = itertools.chain(
            *(_run(engine, wave, {}, counts) for wave in first),
            _run(engine, last, dict(zip(steps, interruptions, strict=True)), counts),
        )
        difference = next(filter(None, (case.difference(got) for case, got in answers)), None)
        stats = engine.stats()
    if not difference and (held := stats["total_pages"] - stats["free_pages"]):
        difference = f"the end, where {held} pages are still held"
    return Finding(difference, counts + Counter(stats))


def _waves(cases: Cases, settings: Settings, rng: random.Random) -> Iterator[list[_Visit]]:
    """The first waves make sure that each mechanism runs. In the last, they meet by chance."""
    for case in cases.opening:
        yield [_Visit(case)]
    long = cases.opening[0]
    meeting = settings.data_parallel_size + 1  # Of so many requests, two are on one rank.
    if settings.enable_prefix_caching and settings.max_num_seqs != 1:
        yield [_Visit(long)] * meeting  # They hold the same pages.
    crowd = itertools.islice(itertools.cycle(cases.crowd), meeting)
    yield [_Visit(case) for case in crowd]

    extra = max(MIN_VISITS, settings.max_num_seqs or 0) - len(cases.others)
    everyone = cases.opening + cases.crowd + 2 * cases.others
    visits = [_Visit(long, abort=rng.randint(1, 2))]
    for case in cases.others + rng.choices(everyone, k=max(0, extra)):
        arrival = rng.choice([0, rng.randrange(12)])
        abort = arrival + rng.randrange(16) if rng.random() < 0.3 else None
        resumes = case.params.constrained or rng.random() < 0.5
        resumes &= case.params.prompt_logprobs is None  # A hand-over cannot carry those.
        visits.append(_Visit(case, arrival, abort, resumes))
    yield rng.sample(visits, len(visits))


def _run(
    engine: Engine,
    visits: Sequence[_Visit],
    interruptions: Mapping[int, str],
    counts: Counter[str],
) -> Iterator[tuple[Case, Result]]:
    """Yield each result as it comes, until the engine is idle."""
    sent: dict[int, _Visit] = {}
    last_event = max([*(visit.arrival for visit in visits), *interruptions])
    for step in itertools.count():
        for visit in visits:
            if visit.arrival == step:
                stream = len(sent) % 2 == 1
                sent[engine.submit(visit.case.prompt, visit.case.params, stream=stream)] = visit
        for request_id, visit in sent.items():
            if visit.abort == step:
                engine.abort(request_id)
        if name := interruptions.get(step):
            if not sent:  # Drafts can end a wave early.
                case = visits[0].case
                sent[engine.submit(case.prompt, case.params)] = _Visit(case)
            counts[name] += 1
            INTERRUPTIONS[name](engine)
        if step >= last_event and not sent:
            return
        before, updates, after = engine.stats(), engine.step(), engine.stats()
        drew = after["generated_tokens"] > before["generated_tokens"]
        counts["late_steps"] += drew and after["steps"] == before["steps"]
        counts["shared_steps"] += after["running"] > engine.settings.data_parallel_size
        counts["cut_prompts"] += after["queued_tokens"] > 0 and not after["waiting"]
        if not counts["hand_overs"]:  # Whose entries are counted with a store's.
            counts["store_loads"] = after["loaded_entries"]
        for update in updates:
            if result := update.result:
                case, _, _, resumes = sent.pop(update.request_id)
                yield case, result
                aborted = any(output.finish_reason == "abort" for output in result.outputs)
                counts["aborts"] += aborted
                counts["constrained"] += case.params.constrained and not aborted
                if aborted and resumes:
                    counts["hand_overs"] += 1
                    sent[_hand_over(engine, case, result)] = _Visit(case)


def _hand_over(engine: Engine, case: Case, result: Result) -> int:
    entries = engine.export_state(case.prompt, result.outputs)()
    return engine.submit(case.prompt, case.params, resume=result.outputs, entries=entries)
