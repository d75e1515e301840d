"""Runs the vision tower, and keeps its last few results: an image may span several steps."""

from collections import OrderedDict

import jax
import numpy as np
from tqdm import tqdm

from callwright.kernels_pallas.kernels import compiler_options
from callwright.model.vision import Patches, VisionTower, cut_patches
from callwright.serve.engine.images import Image, ImageFormat

_KEPT = 4


class ImageEncoder:
    def __init__(self, tower: VisionTower, form: ImageFormat) -> None:
        """It compiles without running: on a CPU, the largest image takes minutes."""
        self._tower, self._form = tower, form
        self._kept: OrderedDict[bytes, np.ndarray] = OrderedDict()
        run = jax.jit(
            VisionTower.__call__, compiler_options=compiler_options(jax.default_backend())
        )
        smallest = np.zeros((form.token_side, form.token_side, 3), np.uint8)
        self._compiled = {
            size: run.lower(self._tower, self._patches(smallest, size)).compile()
            for size in tqdm(form.buckets, desc="Compiling the vision tower", unit="shape")
        }

    @property
    def working_bytes(self) -> int:
        """The device memory that the largest image needs."""
        memory = self._compiled[self._form.most_tokens].memory_analysis()
        return int(memory.temp_size_in_bytes + memory.output_size_in_bytes) if memory else 0

    def encode(self, image: Image) -> np.ndarray:
        """[1 + deep layers, tokens and then padding, hidden]."""
        if (features := self._kept.pop(image.digest, None)) is None:
            tokens = self._form.tokens_in(image)
            size = next(size for size in self._compiled if size >= tokens)
            features = np.asarray(
                self._compiled[size](self._tower, self._patches(image.pixels, size))
            )
        self._kept[image.digest] = features
        if len(self._kept) > _KEPT:
            self._kept.popitem(last=False)
        return features

    def _patches(self, pixels: np.ndarray, size: int) -> Patches:
        form = self._form
        normalized = (pixels / np.float32(255) - np.array(form.mean)) / np.array(form.deviation)
        return cut_patches(normalized.astype(np.float32), form.vision, size)
