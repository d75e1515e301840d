"""lm-evaluation-harness gives the same scores through the server as with transformers itself."""

import json
import os
import shutil
import subprocess

import numpy as np
import pytest

from tests.servers import launched

CAPITALS = {
    "Peru": "Lima",
    "Norway": "Oslo",
    "Kenya": "Nairobi",
    "Japan": "Tokyo",
    "Chad": "N'Djamena",
}


@pytest.fixture
def evaluate(tmp_path):
    command = shutil.which("lm_eval") or pytest.skip("needs lm_eval; run `make test-lm-eval`")
    rows = [{"country": one, "index": n, "city": CAPITALS[one]} for n, one in enumerate(CAPITALS)]
    (tmp_path / "data.json").write_text(json.dumps(rows))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "data.json")}},
        "test_split": "test",
        "doc_to_text": "The capital of {{country}} is",
    }
    choose = {"output_type": "multiple_choice", "doc_to_choice": list(CAPITALS.values())}
    write = {
        "output_type": "generate_until",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 6},
    }
    for name, own, target in ("choose", choose, "index"), ("write", write, "city"):
        task = common | own | {"task": name, "doc_to_target": target}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(task))

    def run(name, back_end, arguments):
        flags = f"--model={back_end}", f"--model_args={arguments}", "--device=cpu", "--log_samples"
        paths = f"--include_path={tmp_path}", f"--output_path={tmp_path / name}"
        offline = {"HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "cache")}
        subprocess.run(
            [command, "--tasks=choose,write", *flags, *paths], env=os.environ | offline, check=True
        )
        chosen, written = (
            list(
                map(
                    json.loads,
                    next(tmp_path.glob(f"{name}/*/samples_{task}*")).read_text().splitlines(),
                )
            )
            for task in ("choose", "write")
        )
        scores = [float(score) for one in chosen for score, _ in one["filtered_resps"]]
        return (
            np.array(scores),
            [one["acc"] for one in chosen],
            [one["filtered_resps"] for one in written],
        )

    return run


def test_the_server_agrees_with_transformers(granite, evaluate):
    scores, *expected = evaluate("hf", "hf", f"pretrained={granite},dtype=float32")
    with launched(granite, "--dtype=float32", "--max-batch=1", "--step-tokens=16") as url:
        served = f"model={granite},base_url={url}/v1/completions,tokenizer_backend="
        for tokenizer in "huggingface", "remote":
            own, *found = evaluate(tokenizer, "local-completions", served + tokenizer)
            print(f"{tokenizer}: the largest gap is {abs(own - scores).max():.1e}; {found}")
            assert abs(own - scores).max() < 1e-3
            assert found == expected
