"""Runs the vision tower on a thread of its own, and keeps its last few results."""

from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np
from tqdm import tqdm

from callwright.kernels_pallas.registry import compiler_options
from callwright.model.layers.vision import Patches, VisionTower, cut_patches
from callwright.serve.engine.images import Image, ImageFormat
from callwright.serve.engine.sequence import SequenceState
from callwright.serve.errors import GenerationError

_KEPT = 4


class ImageEncoder:
    def __init__(self, tower: VisionTower, form: ImageFormat) -> None:
        """It compiles without running: on a CPU, the largest image takes minutes."""
        self.tower, self._form = tower, form
        self._kept: OrderedDict[bytes, Future[np.ndarray]] = OrderedDict()
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="vision")
        run = jax.jit(
            VisionTower.__call__, compiler_options=compiler_options(jax.default_backend())
        )
        smallest = np.zeros((form.token_side, form.token_side, 3), np.uint8)
        self._compiled = {
            size: run.lower(self.tower, self._patches(smallest, size)).compile()
            for size in tqdm(form.buckets, desc="Compiling the vision tower", unit="shape")
        }

    @property
    def working_bytes(self) -> int:
        """The device memory that the largest image needs."""
        memory = self._compiled[self._form.most_tokens].memory_analysis()
        return int(memory.temp_size_in_bytes + memory.output_size_in_bytes) if memory else 0

    def has_encoded(self, seq: SequenceState, start: int) -> bool:
        """Whether the images from this position on are encoded. It starts on those that are not."""
        wanted = [placed for placed in seq.images if placed.end > start]
        for placed in wanted:
            if placed.start not in seq.image_features:
                seq.image_features[placed.start] = self._begin(placed.image)
        futures = [seq.image_features[placed.start] for placed in wanted]
        for future in futures:
            if future.done() and (error := future.exception()):
                seq.fail(GenerationError(f"an image could not be encoded: {error}"))
        return not seq.error and all(future.done() for future in futures)

    def forget(self) -> None:
        """Let the encodings that have begun end, and drop them. The tower is then not in use."""
        self._thread.submit(int).result()
        self._kept.clear()

    def pending(self) -> list[Future[np.ndarray]]:
        return list(self._kept.values())

    def _begin(self, image: Image) -> Future[np.ndarray]:
        features = self._kept.pop(image.digest, None) or self._thread.submit(self._encode, image)
        self._kept[image.digest] = features
        if len(self._kept) > _KEPT:
            self._kept.popitem(last=False)
        return features

    def _encode(self, image: Image) -> np.ndarray:
        """[1 + deep layers, tokens and then padding, hidden]."""
        tokens = self._form.tokens_in(image)
        size = next(size for size in self._compiled if size >= tokens)
        return np.asarray(self._compiled[size](self.tower, self._patches(image.pixels, size)))

    def _patches(self, pixels: np.ndarray, size: int) -> Patches:
        form = self._form
        normalized = (pixels / np.float32(255) - np.array(form.mean)) / np.array(form.deviation)
        return cut_patches(normalized.astype(np.float32), form.vision, size)
