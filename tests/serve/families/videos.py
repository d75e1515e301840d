"""Videos, written with PyAV."""

import io

import av
import numpy as np


def noise_frames(count, height=64, width=96):
    return np.random.default_rng(0).integers(0, 256, (count, height, width, 3), np.uint8)


def encoded(
    frames, rate=10, container="matroska", codec="ffv1", pixels="bgr0", turn=None, ticks=None
):
    """The defaults lose nothing. `ticks` has the frames' times, if they are uneven."""
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate)
        context = stream.codec_context
        (context.height, context.width), context.pix_fmt = frames[0].shape[:2], pixels
        if turn:
            stream.set_display_rotation(turn)
        for tick, array in zip(ticks or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(array, "rgb24")
            frame.pts = tick
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()
