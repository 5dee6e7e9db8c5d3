"""From a user's image to the vectors of its span."""

import base64
import io
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from deepinfer_core.api import RequestError
from deepinfer_v41 import images
from deepinfer_v41.config import read_config
from deepinfer_v41.images import fitted_size, read_pixels, span_length
from tests.deepseek_v41.support import DATA, EXACT, by_hand, golden, tiny_config

VISION = read_config(tiny_config()).vision
FULL_SIZE = VISION.model_copy(update={"max_image_tokens": 1024, "min_pixels": 295_936})
FILE = DATA / "image.png"


def encoded(image, format):
    image.save(buffer := io.BytesIO(), format)
    return buffer.getvalue()


def test_each_stage_of_the_encoder(accelerator):
    expected = golden("vision_exact")
    with by_hand(accelerator=accelerator, dtype="float32") as model:
        patches = model.vision.patches(read_pixels(FILE, VISION))
        features = model.vision.encode(patches)
        cells = model.vision.align(features)
    assert torch.equal(patches.cpu().view(35, 3, 14, 14), expected["patches"].float())
    assert (features.cpu().flatten(0, 1) - expected["vit_out"]).abs().max() < EXACT
    assert (cells.cpu().flatten(0, 1) - expected["aligner_out"]).abs().max() < EXACT


@pytest.mark.parametrize(
    ("source", "fitted", "tokens"),
    [
        ((100, 100), (546, 546), 184),
        ((640, 480), (644, 490), 206),
        ((123, 457), (294, 1050), 202),
        ((1920, 1080), (1708, 966), 968),
        ((4000, 4000), (1302, 1302), 994),
        ((10, 60_000), (42, 511 * 42), 1024),
        ((60_000, 10), (1021 * 42, 42), 1024),
    ],
)
def test_the_released_models_sizes(source, fitted, tokens):
    assert fitted_size(*source, FULL_SIZE) == fitted
    assert span_length(*fitted, FULL_SIZE) == tokens


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(1, 5000), st.integers(1, 150), st.booleans())
def test_any_shape_becomes_whole_patches_within_the_limit(long, short, upright):
    pixels = read_pixels(Image.new("L", (short, long) if upright else (long, short), 9), VISION)
    height, width, _ = pixels.shape
    assert height % 14 == width % 14 == 0 and 9 in pixels
    assert 4 <= span_length(width, height, VISION) <= VISION.max_image_tokens


def test_an_image_keeps_its_aspect_on_grey():
    pixels = read_pixels(Image.new("RGBA", (70, 60), (255, 0, 0, 0)), VISION)
    assert pixels[:, 35].tolist() == [[127] * 3] * 5 + [[255, 0, 0]] * 60 + [[127] * 3] * 5


def test_every_kind_of_source_gives_the_same_pixels():
    data, expected = FILE.read_bytes(), read_pixels(FILE, VISION)
    url = "data:image/png;base64," + base64.b64encode(data).decode()
    with Image.open(FILE) as image:
        for source in [str(FILE), FILE.as_uri(), data, url, image, encoded(image, "BMP")]:
            assert torch.equal(read_pixels(source, VISION), expected)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("https://images.invalid/a.png", "never fetched"),
        (str(DATA / "absent.png"), "is not a file"),
        (DATA, "is not a file"),
        (DATA / "cases.json", "none of PNG"),
        (encoded(Image.new("RGB", (4, 4)), "EPS"), "none of PNG"),
        (FILE.read_bytes()[:2000], "truncated"),
        ("data:image/png;base64,abcde", "base64"),
        (Image.new("RGB", (0, 5)), "0 x 5 pixels"),
        (7, "give a PIL image"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_bad_image_is_refused(source, message):
    with pytest.raises(RequestError, match=message):
        read_pixels(source, VISION)


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(RequestError, match="is not a file"):
        read_pixels(tmp_path / "pipe", VISION)


@pytest.mark.parametrize(("limit", "message"), [("MAX_BYTES", "larger"), ("MAX_PIXELS", "98 x 70")])
def test_size_limits(monkeypatch, limit, message):
    monkeypatch.setattr(images, limit, 5000)
    with pytest.raises(RequestError, match=message):
        read_pixels(FILE, VISION)
