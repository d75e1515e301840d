"""Decodes an image from a request, and resizes it for the vision encoder."""

import base64
import contextlib
import hashlib
import http.client
import io
import threading
import time
import urllib.request
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import PIL.Image
import PIL.ImageOps

from callwright.serve.engine.images import Image, ImageFormat
from callwright.serve.errors import RequestError, too_long
from callwright.serve.limits import LIMITS, check_limit, over_limit

MAX_ASPECT_RATIO = 200
_FORMATS = ("PNG", "JPEG", "WEBP")
_FETCH_SECONDS = 20
_CACHE_BYTES = 1 << 30  # agents resend their images every turn, so keep them decoded


class PictureReader:
    def __init__(self, form: ImageFormat, max_context: int, *, may_fetch: bool) -> None:
        self.form, self._max_context, self._may_fetch = form, max_context, may_fetch
        self._cache: OrderedDict[bytes, Image] = OrderedDict()
        self._lock = threading.Lock()

    def read_all(self, sources: Sequence[bytes | str]) -> list[Image]:
        images, tokens = [], 0
        for number, source in enumerate(sources, 1):
            images.append(self.read(source, f"image {number}"))
            tokens += self.form.tokens_in(images[-1])
            if tokens > self._max_context:  # tiny files can decode to more than memory holds
                raise too_long(tokens, self._max_context)
        return images

    def read(self, source: bytes | str, label: str) -> Image:
        """`source` is a file's bytes, or its URL. `label` names it in errors."""
        try:
            data = source if isinstance(source, bytes) else self._load(source)
            check_limit("image_bytes", len(data), "has a size that")
            digest = hashlib.sha256(data).digest()
            image = self._cache.get(digest) or Image(self._decode(data))
        except ValueError as error:
            message = f"{label} {error}"
            raise RequestError(message, param="messages", code="invalid_image") from error
        with self._lock:
            self._cache[digest] = image
            self._cache.move_to_end(digest)
            while sum(one.pixels.nbytes for one in self._cache.values()) > _CACHE_BYTES:
                self._cache.popitem(last=False)
        return image

    def _load(self, url: str) -> bytes:
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "data":
            try:
                return base64.urlsafe_b64decode(url.partition(",")[2] + "==")  # takes + and / too
            except ValueError as error:
                raise ValueError("is not valid base64") from error
        if scheme not in ("http", "https"):
            raise ValueError("must be a data: URL, or an http or https one")
        if not self._may_fetch:
            raise ValueError("is a link, and this server was not started with --fetch-images")
        return _fetch(url)

    def _decode(self, data: bytes) -> np.ndarray:
        try:
            opened = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
        except PIL.Image.DecompressionBombError as error:
            raise over_limit("image_pixels", "has an area that") from error
        except Exception as error:  # each of Pillow's readers fails in its own ways
            raise ValueError("is not a PNG, JPEG or WebP file") from error
        check_limit("image_pixels", opened.width * opened.height, "has an area that")
        if max(opened.size) > MAX_ASPECT_RATIO * min(opened.size):
            raise ValueError(f"is more than {MAX_ASPECT_RATIO} times as long as it is wide")
        try:
            opened.load()
            with contextlib.suppress(Exception):  # ignore broken EXIF data, as viewers do
                PIL.ImageOps.exif_transpose(opened, in_place=True)
            picture = _as_rgb(opened)
        except Exception as error:
            raise ValueError(f"is corrupt: {error}") from error
        height, width = self.form.fitted(picture.height, picture.width)
        return np.asarray(picture.resize((width, height), PIL.Image.Resampling.BICUBIC))


def _as_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip and not scale
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        page = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(page, picture.convert("RGBA"))
    return picture.convert("RGB")


def _fetch(url: str) -> bytes:
    opener = urllib.request.build_opener()
    opener.handle_open.pop("ftp", None)  # type: ignore[attr-defined]  # a redirect could lead there
    deadline, data = time.monotonic() + _FETCH_SECONDS, bytearray()
    try:
        with opener.open(url, timeout=_FETCH_SECONDS) as response:
            while len(data) <= LIMITS.image_bytes and (piece := response.read1(1 << 20)):
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took over {_FETCH_SECONDS} seconds")
                data += piece
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ValueError(f"could not be fetched: {error}") from error
    return bytes(data)
