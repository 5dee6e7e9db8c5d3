"""The entry point. Every `deepinfer` command imports it, so it leaves torch for later."""

from collections.abc import Iterator

from pydantic import Field

from deepinfer_core.api import Gemm, Offer, Options, Target, hookimpl


class ExampleOptions(Options):
    tile_rows: int = Field(16, ge=1, le=4096)
    """How many rows each product takes."""


@hookimpl
def deepinfer_options() -> type[Options]:
    return ExampleOptions


@hookimpl
def deepinfer_gemm(target: Target) -> Iterator[Offer[Gemm]]:
    def build() -> Gemm:
        from .gemm import Float64Gemm

        options = target.settings.plugins.options("example", ExampleOptions)
        return Float64Gemm(target, options.tile_rows)

    unsupported = None
    if target.platform.device.type != "cpu":
        unsupported = "runs only on the CPU"
    elif "quantized_weights" in target.features:
        unsupported = "has no quantised products"
    yield Offer("float64", build, priority=-1, unsupported=unsupported, batch_invariant=True)
