"""LoRA adapters, against PEFT."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

from callwright.serve.engine import CheckpointError, EngineOptions, RequestError
from tests.checkpoints import edit_json, random_tokens, write_checkpoint
from tests.engines import start_engine
from tests.model.quantized_checkpoints import FORMATS, SIDE, SQUARE, is_projection, quantized_twins
from tests.serve.families.checks import largest_gap
from tests.serve.research.adapters import EXPERTS, write_adapter
from tests.serve.research.asking import asking

PROMPT = random_tokens(70, 8)
SETTINGS = {
    "whole": {"target_modules": "all-linear", "target_parameters": EXPERTS},
    "some": {
        "target_modules": ["v_proj", "in_proj_qkv", "out_proj"],
        "r": 3,
        "use_rslora": True,
        "target_parameters": ["mlp.gate.weight"],
        "alpha_pattern": {"v_proj": 5, "^model.layers.0.linear_attn.out_proj": 7, "gate.weight": 1},
        "rank_pattern": {"out_proj": 2},
    },
}


@pytest.fixture(scope="module")
def adapters(research_engine, tmp_path_factory):
    base, root = research_engine.checkpoint.folder, tmp_path_factory.mktemp("adapters")
    return root, {name: write_adapter(base, root / name, **own) for name, own in SETTINGS.items()}


def check_mixed(engine, models):
    asked = [asking(PROMPT, adapter=name, top_logprobs=5) for name in models]
    outputs = engine.generate(asked)
    gaps = [largest_gap(*one) for one in zip(models.values(), asked, outputs, strict=True)]
    print(f"the largest gaps to PEFT are {gaps}")
    assert max(gaps) < 1e-3
    assert len({one.tokens[0].top for one in outputs}) == len(models)
    return outputs


def test_mixed_adapters_in_one_batch_match_peft(engine, reference, adapters):
    root, models = adapters
    for name in models:
        engine.load_adapter(name, root / name)
    assert [one.cached_tokens for one in check_mixed(engine, models | {None: reference})] == [0] * 3
    assert [one.cached_tokens for one in check_mixed(engine, models)] == [64] * 2

    running = engine.submit(asked := asking(PROMPT, adapter="whole", top_logprobs=5))
    engine.unload_adapter("whole")
    with pytest.raises(RequestError, match="'whole' is not loaded"):
        engine.check(asked)
    with pytest.raises(CheckpointError, match="all 2 places"):
        engine.load_adapter("whole", root / "some")
    (output,) = engine.run()
    assert output.request_id == running
    assert largest_gap(models["whole"], asked, output) < 1e-3

    engine.load_adapter("whole", root / "some")  # the same name and slot, with other weights
    assert check_mixed(engine, {"whole": models["some"]})[0].cached_tokens == 0
    for name in engine.adapters:
        engine.unload_adapter(name)


def edit_factors(folder, edit):
    path = folder / "adapter_model.safetensors"
    safetensors.numpy.save_file(edit(safetensors.numpy.load_file(path)), path)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda at: (at / "adapter_config.json").unlink(), "no adapter_config.json"),
        (lambda at: edit_json(at / "adapter_config.json", use_dora=True), "use_dora"),
        (
            lambda at: edit_json(at / "adapter_config.json", alpha_pattern={"(?i)": 1}),
            "alpha_pattern",
        ),
        (lambda at: edit_json(at / "adapter_config.json", init_lora_weights="astra"), "the base"),
        (lambda at: edit_factors(at, lambda _: {}), "changes none"),
        (lambda at: (at / "adapter_model.safetensors").write_bytes(b"abc"), "truncated"),
        (lambda at: edit_factors(at, lambda all: dict([*all.items()][1:])), "one of a pair"),
        (
            lambda at: edit_factors(at, lambda all: all | {"lm_head.weight": np.ones(1)}),
            "not a LoRA",
        ),
        (
            lambda at: edit_factors(at, lambda all: {k: v * np.nan for k, v in all.items()}),
            "finite",
        ),
        (
            lambda at: edit_factors(at, lambda all: {k: v[1:] for k, v in all.items()}),
            "has factors",
        ),
        (
            lambda at: edit_factors(
                at, lambda all: {k.replace(".1.", ".9."): v for k, v in all.items()}
            ),
            "lacks",
        ),
        (
            lambda at: edit_factors(
                at, lambda all: {k: np.repeat(v, 2, int("_B" in k)) for k, v in all.items()}
            ),
            "--lora-rank 6",
        ),
    ],
)
def test_a_faulty_adapter_is_refused(engine, adapters, tmp_path, spoil, words):
    spoil(folder := shutil.copytree(adapters[0] / "some", tmp_path / "adapter"))
    with pytest.raises(CheckpointError, match=words):
        engine.load_adapter("faulty", folder)
    assert engine.adapters == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"), [("qwen3_moe", {"host_expert_layers": 1}), ("qwen3_next", {})]
)
def test_over_quantized_weights_and_a_dense_mlp(tmp_path, family, options):
    sizes = SQUARE | {"num_experts": 16, "intermediate_size": SIDE} if family == "qwen3_moe" else {}
    base = exact = write_checkpoint(tmp_path / "in", family, mlp_only_layers=[0], **sizes)
    if family == "qwen3_moe":
        base, exact = quantized_twins(base, tmp_path, *FORMATS["awq"](), is_projection)
    model = write_adapter(exact, tmp_path / "adapter", **SETTINGS["whole"])
    limits = {"max_batch": 4, "step_tokens": 80, "lora": [f"tuned={tmp_path / 'adapter'}"]}
    engine = start_engine(base, EngineOptions(dtype="float32", **limits, **options), [4, 80])
    check_mixed(engine, {"tuned": model})
