"""A trainer's side of `grpo.py`: a tiny Qwen3 MoE in plain JAX, with transformers' weight names."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
import tokenizers

Weights = dict[str, jax.Array]

HIDDEN, HEADS, EXPERTS, CHOSEN, LAYERS, WORDS = 64, 4, 4, 2, 2, 259
CONFIG = {
    "model_type": "qwen3_moe",
    "vocab_size": WORDS,
    "hidden_size": HIDDEN,
    "intermediate_size": HIDDEN,
    "moe_intermediate_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": HEADS,
    "num_key_value_heads": HEADS,
    "head_dim": HIDDEN // HEADS,
    "num_experts": EXPERTS,
    "num_experts_per_tok": CHOSEN,
    "norm_topk_prob": True,
    "rope_theta": 10_000,
    "max_position_embeddings": 256,
    "eos_token_id": 256,
}
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.description }} {% endfor %}<tool_call>{ "
    "{% for message in messages %}{{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>"
    "{% endfor %}<|im_end|>{% endfor %}"
)


def random_weights() -> Weights:
    shapes = {"model.embed_tokens.weight": (WORDS, HIDDEN), "model.norm.weight": (HIDDEN,)}
    shapes["lm_head.weight"] = WORDS, HIDDEN
    in_layer: dict[str, tuple[int, ...]] = {
        **{f"self_attn.{one}_proj.weight": (HIDDEN, HIDDEN) for one in "qkvo"},
        **{f"self_attn.{one}_norm.weight": (HIDDEN // HEADS,) for one in "qk"},
        **{f"{one}_layernorm.weight": (HIDDEN,) for one in ("input", "post_attention")},
        "mlp.gate.weight": (EXPERTS, HIDDEN),
        "mlp.experts.gate_up_proj": (EXPERTS, 2 * HIDDEN, HIDDEN),
        "mlp.experts.down_proj": (EXPERTS, HIDDEN, HIDDEN),
    }
    shapes |= {f"model.layers.{n}.{k}": v for n in range(LAYERS) for k, v in in_layer.items()}
    normal = np.random.default_rng(0).normal
    return {
        name: jnp.ones(shape) if len(shape) == 1 else jnp.asarray(normal(0, 0.05, shape), "float32")
        for name, shape in shapes.items()
    }


def save(weights: Weights, folder: Path) -> None:
    """With a tokenizer that has a token for each byte."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({k: n for n, k in enumerate(letters)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_end|>"])
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    safetensors.numpy.save_file(jax.device_get(weights), folder / "model.safetensors")


def logprobs(weights: Weights, tokens: jax.Array) -> jax.Array:
    """[length] -> [length - 1], of each token but the first."""
    x = weights["model.embed_tokens.weight"][tokens]
    for layer in range(LAYERS):
        own = {name.removeprefix(f"model.layers.{layer}."): one for name, one in weights.items()}
        x += _attention(own, _norm(x, own["input_layernorm.weight"]))
        x += _experts(own, _norm(x, own["post_attention_layernorm.weight"]))
    logits = _norm(x, weights["model.norm.weight"]) @ weights["lm_head.weight"].T
    return jnp.take_along_axis(jax.nn.log_softmax(logits[:-1]), tokens[1:, None], 1)[:, 0]


def _norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6) * scale


def _attention(own: Weights, x: jax.Array) -> jax.Array:
    q, k, v = (
        (x @ own[f"self_attn.{one}_proj.weight"].T).reshape(len(x), HEADS, -1) for one in "qkv"
    )
    half = HIDDEN // HEADS // 2
    angles = jnp.arange(len(x))[:, None, None] * 10_000 ** -(jnp.arange(half) / half)

    def turned(heads: jax.Array, name: str) -> jax.Array:
        first, second = jnp.split(_norm(heads, own[f"self_attn.{name}_norm.weight"]), 2, -1)
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    mixed = jax.nn.dot_product_attention(turned(q, "q"), turned(k, "k"), v, is_causal=True)
    return mixed.reshape(x.shape) @ own["self_attn.o_proj.weight"].T


def _experts(own: Weights, x: jax.Array) -> jax.Array:
    routing = x @ own["mlp.gate.weight"].T
    shares = jax.nn.softmax(routing, where=routing >= jax.lax.top_k(routing, CHOSEN)[0][:, -1:])
    gate, up = jnp.split(jnp.einsum("th,ewh->tew", x, own["mlp.experts.gate_up_proj"]), 2, -1)
    return jnp.einsum(
        "te,tew,ehw->th", shares, jax.nn.silu(gate) * up, own["mlp.experts.down_proj"]
    )
