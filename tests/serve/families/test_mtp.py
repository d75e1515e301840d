"""Speculative decoding with the Qwen3.5 family's MTP head."""

import subprocess
import sys

import pytest

from callwright.model.errors import CheckpointError
from callwright.serve.startup_errors import StartupError
from tests.checkpoints import write_checkpoint
from tests.serve.families.checks import start
from tests.serve.families.mtp import add_head, check_drafts


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), "qwen3_5_moe")
    return folder, *add_head(folder)


@pytest.mark.slow
def test_draft_tokens_match_the_reference_and_change_no_score(made):
    folder, *reference = made
    engine = start(folder, speculate="mtp", cache_tokens=1024)
    for async_scheduling in (False, True):
        engine.scheduler.pools[0].blocks.release(
            engine.scheduler.pools[0].blocks.acquire(engine.limits.page_count)
        )
        check_drafts(engine, *reference, async_scheduling=async_scheduling)


@pytest.mark.slow
def test_a_converted_checkpoint_keeps_its_head(made, tmp_path):
    folder, *reference = made
    command = ["-m", "callwright.serve", "convert", folder, tmp_path / "out", "--dtype=float32"]
    subprocess.run([sys.executable, *command, "--text-only"], check=True)
    check_drafts(start(tmp_path / "out", speculate="mtp", cache_tokens=1024), *reference)


def test_a_model_without_a_head_is_told_what_else_to_use(tmp_path):
    with pytest.raises(StartupError, match=r"this model is qwen3_moe.*--speculate lookup"):
        start(write_checkpoint(tmp_path / "plain"), speculate="mtp")
    with pytest.raises(CheckpointError, match=r"lacks tensors: mtp\..*--speculate lookup"):
        start(write_checkpoint(tmp_path / "bare", "qwen3_5_moe"), speculate="mtp")
