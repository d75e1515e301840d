"""Decodes a video into the timed groups of frames that the vision tower takes."""

import dataclasses
import io
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import PIL.Image

from callwright.serve.engine.images import Image, ImageFormat
from callwright.serve.errors import RequestError
from callwright.serve.limits import LIMITS, check_limit
from callwright.serve.offload import blocking_call

# These are the rate and the bounds that Qwen's models were trained with.
_FRAMES_PER_SECOND = 2
_FEWEST_FRAMES, _MOST_FRAMES = 4, 768
_MOST_TOKENS_PER_GROUP = 768
# A playlist, which FFmpeg also takes for a video, could name files and addresses to be opened.
_OPTIONS = {
    "format_whitelist": "mov,matroska,avi,gif",
    "protocol_whitelist": "none",
    "max_pixels": str(LIMITS.video_pixels),
}
_DECODING_BYTES = 40 * LIMITS.video_pixels


def read_video(data: bytes, form: ImageFormat) -> list[tuple[str, Image]]:
    """Each group of frames, with the text that says its time. A ValueError gives the cause."""
    try:
        import av
    except ImportError as error:
        raise ValueError("needs PyAV on the server: pip install 'callwright[video]'") from error
    per_group = form.vision.frames_per_patch
    with blocking_call(memory=_DECODING_BYTES):
        try:
            with av.open(io.BytesIO(data), "r", options=_OPTIONS) as container:
                chosen = _chosen_frames(container, min(_MOST_FRAMES, per_group * form.video_tokens))
            with av.open(io.BytesIO(data), "r", options=_OPTIONS) as container:
                frames = list(_decoded(container, chosen, form))
        except RequestError:
            raise
        except av.FFmpegError as error:
            formats = "MP4, QuickTime, WebM, Matroska, AVI or GIF"
            raise ValueError(f"is corrupt, or is not {formats}: {error.strerror}") from error
    if not frames:
        raise ValueError("has no frames")
    frames += frames[-1:] * (-len(frames) % per_group)
    groups = (
        zip(*frames[n : n + per_group], strict=True) for n in range(0, len(frames), per_group)
    )
    return [
        (f"<{(times[0] + times[-1]) / 2:.1f} seconds>", Image(np.stack(pixels)))
        for times, pixels in groups
    ]


def _chosen_frames(container: Any, most: int) -> set[int]:
    """Evenly spaced in time. A recording's rate varies, so only its packets know their times."""
    if not container.streams.video or not (stream := container.streams.video[0]).codec_context:
        raise ValueError("has no video stream that can be decoded")
    codec = stream.codec_context
    check_limit("video_pixels", codec.width * codec.height, "has an area that")
    ticks: list[int] = []
    for packet in container.demux(stream):
        if packet.size and not packet.is_discard:
            ticks.append((packet.dts or 0) if packet.pts is None else packet.pts)
            check_limit("video_frames", len(ticks), "has a number of frames that")
    if (count := len(ticks)) < 2:
        return set(range(count))
    ticks.sort()
    # The last frame lasts as long as the mean, and the half tick makes up for rounded timestamps.
    seconds = float((ticks[-1] - ticks[0] + 0.5) * count / (count - 1) * stream.time_base)
    wanted = min(max(int(seconds * _FRAMES_PER_SECOND), _FEWEST_FRAMES), most, count)
    places = np.interp(np.linspace(ticks[0], ticks[-1], wanted), ticks, range(count))
    return set(places.round().astype(int).tolist())


def _decoded(
    container: Any, chosen: set[int], form: ImageFormat
) -> Iterator[tuple[float, np.ndarray]]:
    groups = max(1, -(-len(chosen) // form.vision.frames_per_patch))
    tokens = min(form.video_tokens // groups, _MOST_TOKENS_PER_GROUP, form.most_tokens)
    area = form.token_side**2
    limited = dataclasses.replace(form, fewest_pixels=area, most_pixels=tokens * area)
    stream, began = container.streams.video[0], time.monotonic()
    stream.codec_context.options = {"max_pixels": _OPTIONS["max_pixels"]}
    size, first = None, None
    for index, frame in enumerate(container.decode(stream)):
        check_limit("video_decoding_seconds", time.monotonic() - began, "takes a time that")
        if index in chosen:
            picture = frame.to_image().rotate(frame.rotation, expand=True)  # as phones film
            size = size or limited.fitted(picture.height, picture.width)[::-1]
            moment = index / (stream.guessed_rate or 24) if frame.time is None else frame.time
            first = moment if first is None else first
            resized = picture.resize(size, PIL.Image.Resampling.BICUBIC)
            yield float(moment - first), np.asarray(resized)
