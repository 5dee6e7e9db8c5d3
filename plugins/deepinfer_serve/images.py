"""An engine reads any file that a message names, so only data URLs may reach it from outside."""

from __future__ import annotations

import base64
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import aiohttp
from yarl import URL

from deepinfer_core.api import RequestError

FETCH_SECONDS = 30


@dataclass(frozen=True)
class ImagePolicy:
    hosts: frozenset[str]
    """Each is a host, for the standard ports, or host:port."""
    max_bytes: int
    """For all of a request's images together."""

    async def inline(self, messages: list[Any]) -> None:
        """Replace the URLs of allowed hosts by their content, and refuse all other sources."""
        left = self.max_bytes
        for part, source in _outside_images(messages):
            data = await _fetch(self._allowed(source), left)
            left -= len(data)
            given = part["image_url"] if isinstance(part["image_url"], dict) else {}
            part["image_url"] = given | {"url": f"data:;base64,{base64.b64encode(data).decode()}"}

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


def require_inline(messages: list[Any]) -> None:
    """Check at the engine's door, since a router's job does not pass this server's policy."""
    for _, source in _outside_images(messages):
        raise RequestError(f"the image {source[:200]!r} is not a data URL")


def _outside_images(messages: list[Any]) -> Iterator[tuple[Any, str]]:
    """Yield each image part that is not a data URL, with its source."""
    for message in messages:
        content = message.get("content")
        for part in content if isinstance(content, list) else ():
            match part:
                case {"type": "text"}:
                    pass
                case {"type": "image_url", "image_url": {"url": str(source)} | str(source)}:
                    if not source.startswith("data:"):
                        yield part, source
                case _:
                    raise RequestError('a part of a message must be "text" or "image_url"')


async def _fetch(url: URL, limit: int) -> bytes:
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
    except RequestError:
        raise
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:  # Such as a bad user name.
        cause = type(error).__name__
        raise RequestError(f"the image {url} could not be fetched: {cause}") from None
    return bytes(data)
