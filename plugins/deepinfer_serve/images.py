"""An engine reads any file that a message names, so only data URLs may reach it from outside."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import aiohttp
from yarl import URL

from deepinfer_core.api import RequestError
from deepinfer_serve.wire import Hold

FETCH_SECONDS = 30
MAX_FETCHED_IMAGES = 1_024
MAX_URL_LENGTH = 8_192


@dataclass(frozen=True)
class ImagePolicy:
    hosts: frozenset[str]
    """Each is a host, for the standard ports, or host:port."""
    max_bytes: int
    """For all of a request's images together."""

    async def fetch(self, sources: Iterable[str], hold: Hold) -> dict[str, bytes]:
        """Return the content of URLs on allowed hosts, and refuse all other sources."""
        urls = {source: self._allowed(source) for source in sources}
        images, left = {}, self.max_bytes
        for source, url in urls.items():
            images[source] = await _fetch(url, left, hold)
            left -= len(images[source])
        return images

    def _allowed(self, source: str) -> URL:
        try:
            url = URL(source)
            names = {f"{url.host}:{url.port}", url.host if url.is_default_port() else None}
        except (ValueError, IndexError):  # yarl raises the second for "http://[]:@".
            names = set()
        if self.hosts.isdisjoint(names) or url.scheme not in ("http", "https"):
            raise RequestError(
                f"the image {source[:200]!r} is neither a data URL nor on a host that this "
                "server may fetch from (--allow-image-host)"
            )
        return url


def image_sources(messages: Iterable[Any]) -> list[str]:
    return [source for _, source in _images(messages)]


def to_fetch(sources: Iterable[str]) -> list[str]:
    urls = [source for source in dict.fromkeys(sources) if not source.startswith("data:")]
    if len(urls) > MAX_FETCHED_IMAGES:
        raise RequestError(f"a request may name at most {MAX_FETCHED_IMAGES:,} image URLs")
    if any(len(url) > MAX_URL_LENGTH for url in urls):
        raise RequestError(f"an image's URL may have at most {MAX_URL_LENGTH:,} characters")
    return urls


def inline(messages: Iterable[Any], fetched: Mapping[str, bytes]) -> None:
    """Leave only data URLs. This is the engine's door, which a router's jobs pass too."""
    data_urls = {
        source: f"data:;base64,{base64.b64encode(data).decode()}"
        for source, data in fetched.items()
    }
    for part, source in _images(messages):
        if source in data_urls:
            given = part["image_url"] if isinstance(part["image_url"], dict) else {}
            part["image_url"] = given | {"url": data_urls[source]}
        elif not source.startswith("data:"):
            raise RequestError(f"the image {source[:200]!r} is not a data URL")


def _images(messages: Iterable[Any]) -> Iterator[tuple[Any, str]]:
    """Yield each image part with its source, and refuse any other part that could name a file."""
    for message in messages:
        content = message.get("content")
        for part in content if isinstance(content, list) else ():
            match part:
                case {"type": "text" | "refusal"}:
                    pass
                case {"type": "image_url", "image_url": {"url": str(source)} | str(source)}:
                    yield part, source
                case _:
                    raise RequestError('a part of a message must be "text" or "image_url"')


async def _fetch(url: URL, limit: int, hold: Hold) -> bytes:
    data = bytearray()
    try:
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(FETCH_SECONDS)) as session,
            # A redirect could lead to any host.
            session.get(url, allow_redirects=False) as response,
        ):
            if response.status != 200:
                raise RequestError(f"the image {url} could not be fetched: HTTP {response.status}")
            async for piece in response.content.iter_any():
                data += piece
                if len(data) > limit:
                    raise RequestError("the request's images are larger than its body may be")
                hold(len(piece))
    except RequestError:
        raise
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:  # Such as a bad user name.
        cause = type(error).__name__
        raise RequestError(f"the image {url} could not be fetched: {cause}") from None
    return bytes(data)
