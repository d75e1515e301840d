"""A run on hardware has one chance to work, so its command is tried whole at a tiny size."""

import json
import sys
from unittest import mock

import pytest

from benchmarks.hardware import __main__ as command
from benchmarks.hardware import choices


@pytest.mark.slow
def test_it_goes_on_past_a_failure_and_saves_every_figure(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["hardware", "--tiny", "--out", str(tmp_path)])
    monkeypatch.setattr(choices, "without_dependent_launch", lambda engine: 1 / 0)
    assert command.main() == 1
    stages = json.loads((tmp_path / "figures.json").read_text())
    assert "ZeroDivisionError" in stages.pop("Decode of 1, no dependent launch")["error"]
    assert len(stages) == 13
    assert all(stage.get("figures") for stage in stages.values()), stages
    assert stages["Decode of 2, at a context of 16"]["figures"]["ms a token"] > 0
    assert "FAILED" in (tmp_path / "report.md").read_text()


def test_a_hopper_also_checks_and_times_the_kernels_of_other_gpus(monkeypatch):
    engine, stages, asked = mock.MagicMock(), {}, []
    engine.kernels.grouped_matmul.implementation = "pallas-gpu"
    monkeypatch.setattr(command, "Workloads", mock.MagicMock())
    monkeypatch.setattr(choices, "workload_of", mock.Mock())
    monkeypatch.setattr(choices, "ModelPrograms", lambda _, kernels, *rest: asked.append(kernels))
    monkeypatch.setattr(choices, "select_kernels", lambda choice, _: choice)
    command.measure(mock.Mock(run=stages.__setitem__), engine, command.SMALL)
    assert "Kernels on mma" in stages
    stages["Decode of 1, on mma"]()
    stages["Prefill, on mma"]()
    assert asked == ["pallas-mma"] * 2
