"""What a rank does at rank 0's command."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from deepinfer_core.api import Prompt, RequestError, Result, SamplingParams, Update
from deepinfer_core.distributed import messages
from deepinfer_core.distributed.groups import FOREVER
from deepinfer_core.distributed.rank_setup import DistributedSetup
from deepinfer_core.engine.engine import LocalEngine


class Worker:
    """One rank's engine, whose requests go by the ids that rank 0 gave them. Rank 0 has one too."""

    def __init__(self, engine: LocalEngine, setup: DistributedSetup) -> None:
        self.engine, self.parallel, self._setup = engine, setup.parallel, setup
        self._local_ids: dict[int, int] = {}
        self._request_ids: dict[int, int] = {}
        self._refusals: list[Update] = []
        self.checksum = 0
        """Of the last step's results, which must be those of the peers."""

    def submit(self, request_id: int, prompt: Prompt, params: SamplingParams, **how: Any) -> None:
        local_id = self._local_ids[request_id] = self.engine.submit(prompt, params, **how)
        self._request_ids[local_id] = request_id

    def abort(self, request_id: int) -> None:
        if request_id in self._local_ids:
            self.engine.abort(self._local_ids[request_id])

    def step(self) -> list[Update]:
        """Of a tensor group's ranks, only the first reports what they have all produced."""
        updates, self._refusals = self._refusals, []
        for update in self.engine.step():
            updates.append(replace(update, request_id=self._request_ids[update.request_id]))
            if update.result:
                del self._local_ids[self._request_ids.pop(update.request_id)]
        if self._setup.peers.size > 1:
            results = [update.result for update in updates if update.result]
            drawn = [output.token_ids for result in results for output in result.outputs]
            self.checksum = zlib.crc32(repr((len(updates), drawn)).encode())
        return [] if self._setup.peers.rank else updates

    def control(self, command: Mapping[str, Any]) -> bool:
        """Do this rank's part in an update, a sleep or a waking. True: it dropped its graphs."""
        engine, drops = self.engine, self.engine.graph_drops
        match command:
            case {"control": "load", "folder": folder}:
                engine.update_weights(folder)
            case {"control": "write", "bucket": bucket, "final": final, "version": version}:
                tensors = messages.read_bucket(bucket) if bucket else {}
                engine.update_weights(tensors, final=final, version=version)
            case {"control": "abandon"}:
                engine.weights.abandon_update()
                engine.drop_graphs()
            case {"control": "drop_graphs"}:
                engine.drop_graphs()
            case {"control": "sleep", "level": level}:
                engine.sleep(level)
            case {"control": "wake_up", "tags": tags}:
                engine.wake_up(tags)
        return engine.graph_drops > drops

    def stats(self) -> dict[str, int]:
        return self.engine.stats() | self._setup.stats()

    def close(self) -> None:
        try:
            self.engine.close()
        finally:
            self._setup.close()

    def run_busy_loop(self) -> None:
        """Answer rank 0's commands, until it closes the engine."""
        host, monitor = self.parallel.host, self.parallel.monitor
        while True:
            with monitor.guard():
                [command] = host.receive([0], FOREVER)
            if command == messages.SHUTDOWN:
                monitor.stop()
                return
            with monitor.guard(self.parallel.step_limit):
                host.send({0: self._answer(command)})

    def _answer(self, command: Mapping[str, Any]) -> Any:
        if command == messages.PING:
            return None
        for change in command["step"]:
            self._apply(change)
        if "export" in command:
            return self.engine.export_state(*messages.read_export(command))()
        if "control" in command:
            try:
                return {"dropped_graphs": self.control(command)}
            except Exception as error:  # No collective is under way, so the engine lives on.
                return {"error": f"{type(error).__name__}: {error}"}
        if "identify" in command:
            return self.engine.model_identity
        if "stats" in command:
            return self.stats()
        return {"updates": self.step(), "checksum": self.checksum}

    def _apply(self, change: Mapping[str, Any]) -> None:
        if "abort" in change:
            self.abort(change["abort"])
            return
        if "reset_prefix_cache" in change:
            self.engine.reset_prefix_cache()
            return
        request_id, prompt, params, how = messages.read_submit(change)
        try:
            self.submit(request_id, prompt, params, **how)
        except RequestError as error:
            refusal = Result(list(prompt.token_ids), error=str(error))
            self._refusals.append(Update(request_id, result=refusal))
