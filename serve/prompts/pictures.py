"""Decodes a conversation's images and videos, and resizes them for the vision encoder."""

import base64
import contextlib
import dataclasses
import hashlib
import http.client
import io
import re
import threading
import time
import urllib.request
from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
import PIL.Image
import PIL.ImageOps

from callwright.serve.chat.conversation import Message, Picture
from callwright.serve.engine.images import Image, ImageFormat
from callwright.serve.errors import RequestError, too_long
from callwright.serve.limits import LIMITS, check_limit, over_limit
from callwright.serve.offload import blocking_call, yield_point, yielding
from callwright.serve.prompts.history import newest_user_message
from callwright.serve.prompts.videos import read_video
from callwright.toolcalls.events import Code, Diagnostic

MAX_ASPECT_RATIO = 200
_FORMATS = ("PNG", "JPEG", "WEBP")
_FETCH_SECONDS = 20
_ALL_FETCHES_SECONDS = 60
_NOTE = "[{} was here, which you cannot be shown.]"
_BASE64_PIECE = 1 << 19
_NOT_BASE64 = re.compile(r"[^A-Za-z0-9+/_-]+")
_DECODING_BYTES_PER_PIXEL = 12
_CACHE_BYTES = 1 << 30  # agents resend their images every turn, so keep them decoded

_Shown = list[tuple[str, Image]]  # the images of one file, each with the text that comes before it


class ReadPictures(NamedTuple):
    messages: list[Message]
    """With a note in place of each picture that cannot be shown."""
    images: list[Image]
    """One for each picture that is left. A video has become several, with their times as text."""
    diagnostics: list[Diagnostic]


class PictureReader:
    def __init__(self, form: ImageFormat | None, *, may_fetch: bool) -> None:
        """`form` is None for a model that reads only text."""
        self.form, self._may_fetch = form, may_fetch
        self._cache: OrderedDict[tuple[bytes, bool], _Shown] = OrderedDict()
        self._lock = threading.Lock()

    def read_all(
        self, messages: Sequence[Message], roles: Collection[str], max_context: int | None
    ) -> ReadPictures:
        """Refuses a picture that cannot be shown only if it is in the newest user message.

        `roles` are those whose images the chat template shows.
        """
        placed = [
            (index, picture)
            for index, message in enumerate(messages)
            for picture in sorted(message.pictures, key=lambda picture: picture.offset)
        ]
        newest, deadline = newest_user_message(messages), time.monotonic() + _ALL_FETCHES_SECONDS
        result, tokens = ReadPictures(list(messages), [], []), 0
        for index, _ in placed:
            result.messages[index] = dataclasses.replace(messages[index], pictures=())
        # The latest come first, so that old links which no longer answer cannot use up the time.
        for number, (index, picture) in yielding(reversed(list(enumerate(placed, 1)))):
            message, kind = result.messages[index], "video" if picture.is_video else "image"
            try:
                form = self._format_for(message.role, roles, f"{kind} {number}", picture)
                shown = self._read(picture, form, f"{kind} {number}", deadline)
            except RequestError as error:
                if index == newest:
                    raise
                note = f"{error}; the model was shown a note in its place"
                result.diagnostics.insert(0, Diagnostic(Code.CONTENT_LEFT_OUT, note, ""))
                text = _NOTE.format("A video" if picture.is_video else "An image")
                result.messages[index] = _with_text(message, picture.offset, text)
                continue
            tokens += sum(form.tokens_in(image) for _, image in shown)
            if max_context and tokens > max_context:  # tiny files can decode to gigabytes
                raise too_long(tokens, max_context - 1)
            for text, image in reversed(shown):
                result.images.insert(0, image)
                message = dataclasses.replace(message, pictures=[picture, *message.pictures])
                message = _with_text(message, picture.offset, text) if text else message
            result.messages[index] = message
        return result

    def _read(self, picture: Picture, form: ImageFormat, label: str, deadline: float) -> _Shown:
        """`label` names the picture in errors."""
        source = picture.source
        try:
            data = source if isinstance(source, bytes) else self._load(source, deadline)
            check_limit("image_bytes", len(data), "has a size that")
            key = hashlib.sha256(data).digest(), picture.is_video
            decode = read_video if picture.is_video else _read_image
            shown = self._cache.get(key) or decode(data, form)
        except ValueError as error:
            code = "invalid_video" if picture.is_video else "invalid_image"
            raise RequestError(f"{label} {error}", param="messages", code=code) from error
        with self._lock:
            self._cache[key] = shown
            self._cache.move_to_end(key)
            while sum(map(_bytes_in, self._cache.values())) > _CACHE_BYTES:
                self._cache.popitem(last=False)
        return shown

    def _format_for(
        self, role: str, roles: Collection[str], label: str, picture: Picture
    ) -> ImageFormat:
        if self.form is None:
            cause = "this model reads only text"
        elif picture.is_video and self.form.vision.video_token is None:
            cause = "this model reads no video"
        elif role not in roles:
            cause = f"the chat template shows no image in a message whose role is {role}"
        else:
            return self.form
        raise RequestError(f"{label} cannot be used: {cause}", param="messages")

    def _load(self, url: str, deadline: float) -> bytes:
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "data":
            try:
                return _from_base64(url.partition(",")[2])
            except ValueError as error:
                raise ValueError("is not valid base64") from error
        if scheme not in ("http", "https"):
            raise ValueError("must be a data: URL, or an http or https one")
        if not self._may_fetch:
            raise ValueError("is a link, and this server was not started with --fetch-images")
        return _fetch(url, min(deadline - time.monotonic(), _FETCH_SECONDS))


def _read_image(data: bytes, form: ImageFormat) -> _Shown:
    try:
        opened = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)
    except PIL.Image.DecompressionBombError as error:
        raise over_limit("image_pixels", "has an area that") from error
    except Exception as error:  # each of Pillow's readers fails in its own ways
        raise ValueError("is not a PNG, JPEG or WebP file") from error
    check_limit("image_pixels", opened.width * opened.height, "has an area that")
    if max(opened.size) > MAX_ASPECT_RATIO * min(opened.size):
        raise ValueError(f"is more than {MAX_ASPECT_RATIO} times as long as it is wide")
    with blocking_call(memory=_DECODING_BYTES_PER_PIXEL * opened.width * opened.height):
        try:
            opened.load()
            with contextlib.suppress(Exception):  # ignore broken EXIF data, as viewers do
                PIL.ImageOps.exif_transpose(opened, in_place=True)
            picture = _as_rgb(opened)
        except Exception as error:
            raise ValueError(f"is corrupt: {error}") from error
        height, width = form.fitted(picture.height, picture.width)
        resized = picture.resize((width, height), PIL.Image.Resampling.BICUBIC)
        return [("", Image(np.asarray(resized)))]


def _bytes_in(shown: _Shown) -> int:
    return sum(image.pixels.nbytes for _, image in shown)


def _with_text(message: Message, offset: int, text: str) -> Message:
    """The message's pictures all lie at or after the offset."""
    content = message.content[:offset] + text + message.content[offset:]
    moved = [dataclasses.replace(one, offset=one.offset + len(text)) for one in message.pictures]
    return dataclasses.replace(message, content=content, pictures=moved)


def _from_base64(text: str) -> bytes:
    """Takes both alphabets, line breaks and missing padding. One long call would hold the GIL."""
    pieces, rest = [], ""
    for start in yielding(range(0, len(text), _BASE64_PIECE)):
        digits = rest + _NOT_BASE64.sub("", text[start : start + _BASE64_PIECE])
        whole = len(digits) // 4 * 4
        pieces.append(base64.urlsafe_b64decode(digits[:whole]))
        rest = digits[whole:]
    return b"".join([*pieces, base64.urlsafe_b64decode(rest + "==")])


def _as_rgb(picture: PIL.Image.Image) -> PIL.Image.Image:
    if picture.mode.startswith("I"):  # 16 bits of grey, which Pillow would clip and not scale
        picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
    if picture.has_transparency_data:
        page = PIL.Image.new("RGBA", picture.size, "white")
        picture = PIL.Image.alpha_composite(page, picture.convert("RGBA"))
    return picture.convert("RGB")


def _fetch(url: str, seconds: float) -> bytes:
    if seconds <= 0:
        raise ValueError(f"was not fetched: the other images took {_ALL_FETCHES_SECONDS} seconds")
    opener = urllib.request.build_opener()
    opener.handle_open.pop("ftp", None)  # type: ignore[attr-defined]  # a redirect could lead there
    deadline, data = time.monotonic() + seconds, bytearray()
    try:
        with opener.open(url, timeout=seconds) as response:
            while len(data) <= LIMITS.image_bytes and (piece := response.read1(1 << 20)):
                yield_point()
                if time.monotonic() > deadline:
                    raise TimeoutError(f"it took over {seconds:.0f} seconds")
                data += piece
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ValueError(f"could not be fetched: {error}") from error
    return bytes(data)
