"""From the image that a user gave to the pixels that the encoder takes."""

from __future__ import annotations

import base64
import io
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError
from torch import Tensor

from deepinfer_core.api import RequestError
from deepinfer_v41.config import VisionConfig

MAX_BYTES = 64 << 20
MAX_PIXELS = 80_000_000
# Some of Pillow's other formats are read by starting a program.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")
GREY = (127, 127, 127)
WHITE = (255, 255, 255)


def open_image(source: object) -> Image.Image:
    """Read the header of a PIL image, encoded bytes, a data URL or a file, and decode nothing."""
    with _decoding():
        if isinstance(source, Image.Image):
            image = source
        else:
            image = Image.open(io.BytesIO(_read_bytes(source)), formats=FORMATS)
            # A camera's JPEG may carry a preview as its second frame.
            if image.format != "MPO" and getattr(image, "is_animated", False):
                raise RequestError("it has several frames or pages; send each as an image")
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise RequestError(
            f"it has {image.width} x {image.height} pixels, and may have 1 to {MAX_PIXELS:,}"
        )
    return image


def read_pixels(source: object, config: VisionConfig) -> Tensor:
    """Return [height, width, 3] uint8: the image as a viewer shows it, fitted to the encoder."""
    image = open_image(source)
    with _decoding():
        image = _opaque(_eight_bits(ImageOps.exif_transpose(image)))
        fitted = _fit(image, *fitted_size(image.width, image.height, config))
    return torch.from_numpy(np.array(fitted))


def span_length(width: int, height: int, config: VisionConfig) -> int:
    """Return the tokens of a fitted image: a start, rows of cells that each end a line, an end."""
    cell = config.patch_size * config.downsample_ratio
    return math.ceil(height / cell) * (math.ceil(width / cell) + 1) + 2


def fitted_size(width: int, height: int, config: VisionConfig) -> tuple[int, int]:
    """Return a width and height in whole patches: enough pixels, and not too many tokens."""
    patch, cell = config.patch_size, config.patch_size * config.downsample_ratio
    if width * height < config.min_pixels:
        growth = math.sqrt(config.min_pixels / (width * height))
        width, height = int(width * growth), int(height * growth)
    rounded = math.ceil(width / patch) * patch, math.ceil(height / patch) * patch
    if span_length(*rounded, config) <= config.max_image_tokens:
        return rounded

    budget, aspect = config.max_image_tokens - 2, height / width
    columns = math.sqrt(budget / aspect + 0.25) - 0.5
    rows = columns * aspect
    if columns < 1:
        return cell, budget // 2 * cell
    if rows < 1:
        return (budget - 1) * cell, cell
    shrink = min(int(columns) * cell / width, int(rows) * cell / height)
    return int(width * shrink / patch) * patch, int(height * shrink / patch) * patch


@contextmanager
def _decoding() -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        raise RequestError(f"it is none of {', '.join(FORMATS)}") from None
    except Exception as error:  # A decoder can fail in any way.
        raise RequestError(str(error)) from None


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deeper greys at 255, which leaves them white or black."""
    if not image.mode.startswith(("I", "F")):
        return image
    values = np.asarray(image, dtype=np.float32)
    # Only the 16-bit modes say what white is. The others are used with any of these ranges.
    ranges = (65_535,) if image.mode.startswith("I;16") else (1, 255, 65_535)
    top = float(values.max())
    white = next((each for each in ranges if top <= each), top)
    if (transparent := image.info.get("transparency")) is not None:
        values = np.where(values == transparent, white, values)
    return Image.fromarray((values * (255 / white)).round().clip(0, 255).astype(np.uint8))


def _opaque(image: Image.Image) -> Image.Image:
    """Lay it on white. What is transparent is usually stored as black, and so is text."""
    if not image.has_transparency_data:
        return image.convert("RGB")
    image, page = image.convert("RGBA"), Image.new("RGB", image.size, WHITE)
    page.paste(image, mask=image)
    return page


def _fit(image: Image.Image, width: int, height: int) -> Image.Image:
    # A sliver would otherwise be scaled to no pixels across.
    if image.height * width < image.width:
        image = image.resize((width, 1))
    elif image.width * height < image.height:
        image = image.resize((1, height))
    return ImageOps.pad(image, (width, height), Image.Resampling.BICUBIC, color=GREY)


def _read_bytes(source: object) -> bytes:
    if isinstance(source, str) and source.startswith("data:"):
        header, _, body = source.partition(",")
        data = base64.b64decode(body) if header.endswith(";base64") else unquote_to_bytes(body)
    elif isinstance(source, str | os.PathLike):
        data = _read_file(os.fspath(source))
    elif isinstance(source, bytes):
        data = source
    else:
        raise RequestError("give a PIL image, bytes, a data URL or the path of a file")
    if len(data) > MAX_BYTES:
        raise RequestError(f"it is larger than {MAX_BYTES >> 20} MiB")
    return data


def _read_file(name: str) -> bytes:
    if name.startswith("file:///"):
        name = unquote(name.removeprefix("file://"))
    elif "://" in name:
        raise RequestError("URLs are never fetched; give a data URL or the path of a file")
    # A pipe or a device could keep the engine waiting.
    if not (path := Path(name)).is_file():
        raise RequestError(f"{name[:200]!r} is not a file")
    with path.open("rb") as file:
        return file.read(MAX_BYTES + 1)
