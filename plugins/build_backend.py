"""setuptools, except that the root project's extras resolve to the folders of this checkout.

Our distributions are on no index. The metadata that an installer resolves with therefore names
each plugin by its folder, while built wheels keep plain pins and hold no path.
"""

from __future__ import annotations

import re
import tomllib
from pathlib import Path
from typing import Any

from setuptools import build_meta
from setuptools.build_meta import (
    build_sdist,
    get_requires_for_build_editable,
    get_requires_for_build_sdist,
    get_requires_for_build_wheel,
)

__all__ = [
    "build_editable",
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_editable",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_editable",
    "prepare_metadata_for_build_wheel",
]

ROOT = Path(__file__).resolve().parent.parent
PIN = re.compile(r"^Requires-Dist: (deepinfer-[\w-]+)(\[.*?\])? ?==[^;\s]+", re.MULTILINE)

Config = dict[str, Any] | None


def plugin_folders() -> dict[str, Path]:
    """Return the folder of each plugin in the checkout, by the name of its distribution."""
    projects = [*ROOT.glob("deepinfer_*/pyproject.toml"), *ROOT.glob("plugins/*/pyproject.toml")]
    return {
        tomllib.loads(project.read_text("utf-8"))["project"]["name"]: project.parent
        for project in sorted(projects)
    }


def prepare_metadata_for_build_wheel(
    metadata_directory: str, config_settings: Config = None
) -> str:
    name = build_meta.prepare_metadata_for_build_wheel(metadata_directory, config_settings)
    folders = plugin_folders()

    def by_folder(pin: re.Match[str]) -> str:
        if (
            pin[1] not in folders
        ):  # Built from a source archive, which holds only the bundled plugins.
            return pin[0]
        # The last space keeps the semicolon of a marker out of the URL.
        return f"Requires-Dist: {pin[1]}{pin[2] or ''} @ {folders[pin[1]].as_uri()} "

    metadata = Path(metadata_directory, name, "METADATA")
    metadata.write_text(PIN.sub(by_folder, metadata.read_text("utf-8")), "utf-8")
    return name


prepare_metadata_for_build_editable = prepare_metadata_for_build_wheel


# Both builders drop `metadata_directory`: setuptools would copy its paths into the wheel.
def build_wheel(
    wheel_directory: str, config_settings: Config = None, metadata_directory: str | None = None
) -> str:
    return build_meta.build_wheel(wheel_directory, config_settings)


def build_editable(
    wheel_directory: str, config_settings: Config = None, metadata_directory: str | None = None
) -> str:
    return build_meta.build_editable(wheel_directory, config_settings)
