"""Images as the engine takes them: sized, named by content, and placed among a prompt's tokens."""

import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from callwright.model.checkpoint.files import Checkpoint
from callwright.model.config import VisionConfig
from callwright.model.errors import CheckpointError
from callwright.model.families import read_config
from callwright.serve.errors import RequestError
from callwright.serve.options import EngineOptions


@dataclass(frozen=True, eq=False)
class Image:
    pixels: np.ndarray
    """uint8 [height, width, 3], of a size that `ImageFormat.fitted` gives. A video is a
    series of images [frames, height, width, 3], each with the frames of one patch."""

    @property
    def size(self) -> tuple[int, int]:
        height, width = self.pixels.shape[-3:-1]
        return height, width

    @functools.cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(repr(self.pixels.shape).encode() + self.pixels.tobytes()).digest()


class PlacedImage(NamedTuple):
    """Its rows and columns are counted in tokens."""

    image: Image
    start: int
    rows: int
    columns: int

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns


@dataclass(frozen=True, kw_only=True)
class ImageFormat:
    vision: VisionConfig
    fewest_pixels: int
    most_pixels: int
    mean: tuple[float, ...]
    deviation: tuple[float, ...]
    video_tokens: int = EngineOptions.video_tokens

    @property
    def token_side(self) -> int:
        return self.vision.patch_size * self.vision.merge_size

    @property
    def most_tokens(self) -> int:
        return self.most_pixels // self.token_side**2

    @property
    def buckets(self) -> list[int]:
        """The token counts that images are padded to, each compiled once."""
        most = self.most_tokens
        return sorted({min(size, most) for size in (256, 1024, max(most // 2, 1024), most)})

    def tokens_in(self, image: Image) -> int:
        return math.prod(image.size) // self.token_side**2

    def token_for(self, image: Image) -> int | None:
        return self.vision.video_token if image.pixels.ndim == 4 else self.vision.image_token

    def fitted(self, height: int, width: int) -> tuple[int, int]:
        """The nearest size in whole tokens that is within the limits, as the model was trained."""
        side = self.token_side
        rows, columns = round(height / side), round(width / side)
        if rows * columns * side**2 < min(self.fewest_pixels, self.most_pixels):
            scale = math.sqrt(self.fewest_pixels / (height * width))
            rows, columns = (math.ceil(length * scale / side) for length in (height, width))
        if rows * columns > self.most_tokens:
            scale = math.sqrt(height * width / self.most_pixels)
            rows, columns = (
                max(1, math.floor(length / scale / side)) for length in (height, width)
            )
        return min(rows, self.most_tokens) * side, min(columns, self.most_tokens) * side

    def expand(self, tokens: Sequence[int], images: Sequence[Image]) -> list[int]:
        """A template writes one token for an image, which must become one for each merged patch."""
        is_image = np.equal(tokens, self.vision.image_token)
        if is_image.sum() != len(images):
            raise RequestError("the chat template does not show every image", param="messages")
        own, repeats = np.array(tokens), np.ones(len(tokens), int)
        own[is_image] = list(map(self.token_for, images))
        repeats[is_image] = list(map(self.tokens_in, images))
        return list(np.repeat(own, repeats).tolist())

    def place(self, images: Sequence[Image], prompt: Sequence[int]) -> list[PlacedImage]:
        """Each image takes the next run of image tokens, with one for each merged patch."""
        placed: list[PlacedImage] = []
        side, tokens, end = self.token_side, np.array(prompt), 0
        marks_of = functools.cache(lambda token: np.flatnonzero(tokens == token))
        for image in images:
            shape, marks = image.pixels.shape, marks_of(self.token_for(image))
            is_shaped = len(shape) > 2 and shape[:-3] in ((), (self.vision.frames_per_patch,))
            height, width, colours = shape[-3:] if is_shaped else (0, 0, 0)
            marks = marks[np.searchsorted(marks, end) :]
            count = (height // side) * (width // side)
            is_sized = not height % side and not width % side and 0 < count <= self.most_tokens
            if not is_sized or colours != 3 or image.pixels.dtype != np.uint8:
                message = f"images must be uint8 RGB, in up to {self.most_tokens} {side}-px squares"
                raise RequestError(message, param="images")
            if len(marks) < count or marks[count - 1] - marks[0] != count - 1:
                raise RequestError("the prompt lacks an image's run of tokens", param="images")
            placed.append(PlacedImage(image, int(marks[0]), height // side, width // side))
            end = placed[-1].end
        return placed


def image_format(checkpoint: Checkpoint, options: EngineOptions) -> ImageFormat | None:
    """None if the model is to read only text."""
    values = checkpoint.read_json("config.json", required=False)
    if (
        options.text_only
        or "vision_config" not in values
        or not (vision := read_config(values).vision)
    ):
        return None
    given = checkpoint.read_json("preprocessor_config.json", required=False)
    given |= checkpoint.read_json("processor_config.json", required=False).get(
        "image_processor", {}
    )
    try:
        size = (given.get("size") or {}) | {key: value for key, value in given.items() if value}
        fewest = size.get("min_pixels") or size.get("shortest_edge") or 1 << 16
        most = size.get("max_pixels") or size.get("longest_edge") or 1 << 24
        side = vision.patch_size * vision.merge_size
        return ImageFormat(
            vision=vision,
            fewest_pixels=int(fewest),
            most_pixels=max(side**2, min(int(most), options.image_tokens * side**2)),
            video_tokens=options.video_tokens,
            mean=tuple(np.broadcast_to(np.float32(given.get("image_mean", 0.5)), 3)),
            deviation=tuple(np.broadcast_to(np.float32(given.get("image_std", 0.5)), 3)),
        )
    except (AttributeError, TypeError, ValueError) as error:
        raise CheckpointError(f"preprocessor_config.json cannot be read: {error}") from error


def coordinates(images: Sequence[PlacedImage], positions: np.ndarray) -> np.ndarray:
    """[3, positions]. M-RoPE positions (time, row, column), as Qwen-VL defines them."""
    result, shift = np.tile(positions, (3, 1)), 0
    for image in images:
        is_inside = (image.start <= positions) & (positions < image.end)
        row, column = np.divmod(positions[is_inside] - image.start, image.columns)
        result[:, is_inside] = image.start + shift + np.stack([0 * row, row, column])
        shift += max(image.rows, image.columns) - image.rows * image.columns
        result[:, positions >= image.end] = positions[positions >= image.end] + shift
    return result
