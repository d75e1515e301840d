"""Has llama.cpp write the tiny GGUF file: scripts/llama-cpp && python -m tests.data.gguf.write"""

import tempfile
from pathlib import Path

from tests.checkpoints import edit_json, edit_tensors, reference_model, write_checkpoint
from tests.fixtures.templates import MINIMAL
from tests.gguf.llama_cpp import convert, tool
from tests.model.gguf_files import TINY
from tests.serve.families.mtp import ReferenceHead

SETTINGS = {
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "full_attention_interval": 2,
    "num_experts": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "linear_num_value_heads": 4,
    "linear_value_head_dim": 16,
    "initializer_range": 0.05,
    "mtp_num_hidden_layers": 1,
}
MIX = "attn_qkv=q5_k", "attn_k=iq4_xs", "ffn_up_exps=q6_k", "attn_output=q4_1"

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        folder = write_checkpoint(Path(name), "qwen3_5_moe", template=MINIMAL, **SETTINGS)
        head = ReferenceHead(reference_model(folder))
        edit_tensors(folder, lambda tensors: tensors.update(head.tensors()))
        edit_json(folder / "generation_config.json", do_sample=True, temperature=0.7, top_k=20)
        convert([folder, folder / "f32.gguf", "--model-name", "tiny"])
        flags = [part for one in MIX for part in ("--tensor-type", one)]
        tool("quantize", *flags, folder / "f32.gguf", TINY, "Q4_K_M")
