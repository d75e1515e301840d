"""The shapes that real models ask of the kernels."""

from dataclasses import dataclass
from typing import Any

from callwright.kernels_pallas.common.weight import WeightFormat
from callwright.model.config import Precision
from callwright.model.families import read_config
from callwright.model.transformer import Transformer

CHOSEN_EXPERTS = 8
MOST_SEQUENCES = 64
MOST_CONTEXT = 262144
"""With the server's defaults, these two give the size of a step's page table."""

FORMATS = {
    "bf16": WeightFormat(),
    "int8": WeightFormat("int8"),
    "int4": WeightFormat("int4", (1, 32), has_zero_points=True, scale_dtype="bfloat16"),
    "fp8": WeightFormat("fp8"),
    "fp8 blocks": WeightFormat("fp8", (128, 128)),
}
"""Those of `--quantize`, and that of Qwen's FP8 checkpoints."""


@dataclass(frozen=True)
class Matrix:
    name: str
    groups: int
    outputs: int
    inputs: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.groups, self.outputs, self.inputs

    def rows_for(self, tokens: int) -> int:
        return tokens if self.groups == 1 else tokens * CHOSEN_EXPERTS


@dataclass(frozen=True)
class Shapes:
    name: str
    layers: int
    vocabulary: int
    hidden: int
    experts: int
    expert_width: int
    heads: tuple[int, int, int]
    """Query heads, KV heads, and their size."""
    delta_heads: tuple[int, int, int, int] | None = None
    """Key heads, value heads, and the size of each kind."""

    @property
    def expert_matrices(self) -> tuple[Matrix, Matrix]:
        return (
            Matrix("experts' gate and up", self.experts, 2 * self.expert_width, self.hidden),
            Matrix("experts' down", self.experts, self.hidden, self.expert_width),
        )

    @property
    def matrices(self) -> tuple[Matrix, ...]:
        mixed = self.heads[0] * self.heads[2]
        queries = 2 * mixed if self.delta_heads else mixed  # a hybrid's come with their gates
        return (
            *self.expert_matrices,
            Matrix("query projection", 1, queries, self.hidden),
            Matrix("output projection", 1, self.hidden, mixed),
        )

    @property
    def stored_matrices(self) -> list[tuple[Matrix, str]]:
        """The first in every format, and the others in fp8."""
        first, *others = self.matrices
        return [(first, name) for name in FORMATS] + [(matrix, "fp8") for matrix in others]


@dataclass(frozen=True)
class Load:
    streams: int
    step_tokens: int
    context: int

    @property
    def steps(self) -> dict[str, tuple[int, int]]:
        """Sequences, and the tokens of each."""
        return {
            "decode": (1, 1),
            f"decode of {self.streams}": (self.streams, 1),
            "prefill": (1, self.step_tokens),
        }


QWEN3_30B = Shapes("Qwen3-30B-A3B", 48, 151936, 2048, 128, 768, (32, 4, 128))
QWEN36_35B = Shapes("Qwen3.6-35B-A3B", 40, 248320, 2048, 256, 512, (16, 2, 256), (16, 32, 128, 128))
TINY = Shapes("A tiny model", 4, 512, 128, 16, 128, (2, 1, 128), (1, 2, 128, 128))

FULL_LOAD = Load(streams=32, step_tokens=2048, context=8192)
LIGHT_LOAD = Load(streams=2, step_tokens=128, context=256)


def config_of(shapes: Shapes) -> dict[str, Any]:
    """A config.json."""
    head_keys = "num_attention_heads", "num_key_value_heads", "head_dim"
    config = {
        "model_type": "qwen3_moe",
        "max_position_embeddings": MOST_CONTEXT,
        "num_hidden_layers": shapes.layers,
        "vocab_size": shapes.vocabulary,
        "hidden_size": shapes.hidden,
        "num_experts": shapes.experts,
        "num_experts_per_tok": CHOSEN_EXPERTS,
        "moe_intermediate_size": shapes.expert_width,
        "intermediate_size": CHOSEN_EXPERTS * shapes.expert_width,
        "norm_topk_prob": True,
        **dict(zip(head_keys, shapes.heads, strict=True)),
    }
    if shapes.delta_heads:
        delta_keys = "num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim"
        config |= {
            f"linear_{key}": n for key, n in zip(delta_keys, shapes.delta_heads, strict=True)
        }
        config["model_type"] = "qwen3_5_moe_text"
        config["shared_expert_intermediate_size"] = shapes.expert_width
    return config


def model_of(shapes: Shapes) -> Transformer:
    """At `--quantize fp8`, with no weights yet."""
    return Transformer(read_config(config_of(shapes)), Precision.named("bfloat16", "fp8"))
