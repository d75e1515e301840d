"""GGUF's names for modules, and transformers' names for them."""

import re

from callwright.model.config import ModelConfig

_HYPER_PARTS = {
    "norm": "hc_norm",
    "down": "input_mix_weight_down",
    "up": "input_mix_weight_up",
    "inject": "block_inject_weight",
}
_MLP_PARTS = "gate", "up", "down"
_IN_MODEL = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    **{f"output_hc_{a}": f"model.hyper_connection_mixer.{b}" for a, b in _HYPER_PARTS.items()},
    "mtp.blk.0.nextn.eh_proj": "mtp.fc",
    "mtp.blk.0.nextn.enorm": "mtp.pre_fc_norm_embedding",
    "mtp.blk.0.nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "mtp.blk.0.nextn.shared_head_norm": "mtp.norm",
    "v.patch_embd": "model.visual.patch_embed.proj",
    "v.position_embd": "model.visual.pos_embed",
    "v.post_ln": "model.visual.merger.norm",
    "mm.0": "model.visual.merger.linear_fc1",
    "mm.2": "model.visual.merger.linear_fc2",
}
_IN_LAYER = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    **{f"attn_{one}": f"self_attn.{one}_proj" for one in "qkv"},
    **{f"attn_{one}_norm": f"self_attn.{one}_norm" for one in "qk"},
    "attn_output": "self_attn.o_proj",
    "indexer.qk_proj": "self_attn.indexer.index_qk_proj",
    **{f"indexer.{one}_norm": f"self_attn.indexer.{one}_layernorm" for one in "qk"},
    **{f"ffn_{one}": f"mlp.{one}_proj" for one in _MLP_PARTS},
    **{f"ffn_{one}_shexp": f"mlp.shared_expert.{one}_proj" for one in _MLP_PARTS},
    **{f"ffn_{one}_exps": f"mlp.experts.{{}}.{one}_proj" for one in _MLP_PARTS},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_in": "linear_attn.in_proj_qkvz",
    "ssm_ba": "linear_attn.in_proj_ba",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    **{f"hc_attn_{a}": f"attn_hyper_connection.{b}" for a, b in _HYPER_PARTS.items()},
    **{f"hc_ffn_{a}": f"mlp_hyper_connection.{b}" for a, b in _HYPER_PARTS.items()},
    **{f"ple_{one}": f"ple.{one}_proj" for one in ("key", "value")},
    **{f"ple_{one}": f"ple.{one}" for one in ("norm_key", "norm_query", "norm_conv", "conv1d")},
}
_IN_TOWER_LAYER = {
    "ln1": "norm1",
    "ln2": "norm2",
    "attn_qkv": "attn.qkv",
    "attn_out": "attn.proj",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
}
_IN_MERGER = {"norm": "norm", "fc1": "linear_fc1", "fc2": "linear_fc2"}
_STACKS = {
    "blk": ("model.layers", _IN_LAYER),
    "mtp.blk": ("mtp.layers", _IN_LAYER),
    "v.blk": ("model.visual.blocks", _IN_TOWER_LAYER),
    "v.deepstack": ("model.visual.deepstack_merger_list", _IN_MERGER),
}
_NAME = re.compile(r"(?:(blk|mtp\.blk|v\.blk|v\.deepstack)\.(\d+)\.)?(.*?)(\.weight|\.bias)?")


class Name:
    """A tensor's name in four parts, as in `blk` `3` `attn_q` `.weight`."""

    def __init__(self, text: str) -> None:
        found = _NAME.fullmatch(text.replace("\n", " "))
        assert found
        self.stack, self.number, self.module, self.suffix = found.groups("")

    @property
    def is_in_decoder(self) -> bool:
        return self.stack in ("blk", "mtp.blk")

    def with_module(self, module: str) -> str:
        return f"{self.stack}.{self.number}.{module}{self.suffix}".removeprefix("..")

    def in_transformers(self, config: ModelConfig) -> str:
        """A name that is not known stays as it is. Experts have "{}" for their number."""
        whole = self.with_module(self.module).removesuffix(self.suffix)
        prefix, modules = _STACKS.get(self.stack, ("", {}))
        if self.module not in modules:
            return _IN_MODEL.get(whole, whole) + self.suffix
        number = int(self.number)
        if self.stack == "v.deepstack" and config.vision and number in config.vision.deep_layers:
            number = config.vision.deep_layers.index(number)
        suffix = "" if self.module in ("ssm_a", "ssm_dt") else self.suffix
        return f"{prefix}.{number}.{modules[self.module]}{suffix}"
