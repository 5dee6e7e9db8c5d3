"""Offers to keep the routed experts that do not fit outside the device's memory."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from deepinfer_core.api import ExpertOffload, Footprint, Offer, Options, Target, hookimpl
from deepinfer_offload.options import OffloadOptions


@hookimpl
def deepinfer_options() -> type[Options]:
    return OffloadOptions


@hookimpl
def deepinfer_offload(target: Target, footprint: Footprint) -> Iterator[Offer[ExpertOffload]]:
    from deepinfer_offload.files import FileOffload
    from deepinfer_offload.plan import plan
    from deepinfer_offload.streaming import HostOffload

    linked = target.platform.host_link is not None
    planned = plan(target, footprint)
    yield Offer(
        "host" if linked else "files",
        partial(HostOffload if linked else FileOffload, target, planned),
        unsupported=planned.objection,
        batch_invariant=True,
        capturable=linked,
    )
