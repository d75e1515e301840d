import json
import subprocess

import pytest
from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from callwright.serve.bench import agent, client, measures
from callwright.serve.bench.client import Client, Timing
from callwright.serve.startup_errors import BenchError
from tests.servers import COMMAND, free_port, serving

QUICK = ["--streams", "1", "3", "--rounds=1", "--output-tokens=4", "--prompt-tokens=40"]
USAGE = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 3}}


def bench(*arguments):
    return subprocess.run([COMMAND, "bench", *map(str, arguments)], capture_output=True, text=True)


def other_server(*chunks):
    """One that, like OpenAI's, refuses fields that it does not know."""

    async def chat(request):
        if "ignore_eos" in await request.json():
            return JSONResponse({"error": "Unrecognized request argument: ignore_eos"}, 400)
        events = (f"data: {json.dumps(chunk)}\r\n\r\n" for chunk in chunks)
        return Response(": waiting\n\n" + "".join(events) + "data: [DONE]\n\n")

    return serving(Starlette(routes=[Route("/v1/chat/completions", chat, methods=["POST"])]))


def test_a_running_server_as_a_table(serve):
    lines = bench(serve(), *QUICK, "--only", "prefill", "streams").stdout.splitlines()
    assert [line[:10].strip() for line in lines] == ["", "Prefill of", "1 at once", "3 at once"]
    assert all(float(figure) > 0 for figure in lines[-1].split()[-3:])


@pytest.mark.slow
def test_a_config_alone_with_random_weights(shared, tmp_path):
    values = json.loads((shared / "qwen" / "configs" / "Qwen3-30B-A3B.json").read_text())
    small = {"num_hidden_layers": 1, "hidden_size": 128, "num_experts": 8, "vocab_size": 2000}
    small |= {"num_attention_heads": 4, "head_dim": 16, "moe_intermediate_size": 64}
    (config := tmp_path / "small.json").write_text(json.dumps(values | small))
    flags = "--random-weights", "--quantize=fp8", "--max-batch=2", "--step-tokens=16", "--json"
    result = bench(config, *QUICK, *flags)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert 40 <= report["prefill"]["prompt_tokens"] < 60
    assert [one["streams"] for one in report["streams"]] == [1, 3]
    turns = report["agent"]
    assert turns["output_tokens"] == sum(turn.max_tokens for turn in agent.turns(""))
    assert 0.8 < turns["cached_tokens"] / turns["prompt_tokens"] < 0.95


def test_the_agent_has_30_tools_and_ten_turns_that_extend_each_other():
    turns = [turn.messages for turn in agent.turns("")]
    assert len({tool["function"]["name"] for tool in agent.tools()}) == 30
    assert [turns[-1][: len(one)] for one in turns] == turns
    assert len(turns) == 10
    edit = json.loads(turns[2][-2]["tool_calls"][0]["function"]["arguments"])
    assert edit["old_text"] in turns[1][-1]["content"]


def test_a_chunk_with_only_the_role_is_not_the_first_token(monkeypatch):
    deltas = [{"role": "assistant", "content": ""}, {"reasoning": "a"}, {"content": "b"}, {}]
    chunks = [{"choices": [{"delta": delta}]} for delta in deltas]
    with other_server(*chunks, USAGE) as url:
        timed = Client(url, "any", None)
        timed.chat([], 3)
        monkeypatch.setattr(client, "perf_counter", iter([10, 12, 17]).__next__)
        assert timed.chat([], 3) == Timing(2, 7, 9, 3, None)
    assert not timed.can_ignore_eos


def test_figures_from_timings():
    class Steady:
        def chat(self, messages, max_tokens):
            return Timing(0.5, 0.5 + 0.02 * (max_tokens - 1), 120, max_tokens, 20)

    assert measures.prefill(Steady(), 100, 3)["tokens_per_second"] == 200
    assert measures.streams(Steady(), 2, 11, 1)["ms_per_token"] == pytest.approx(20)
    assert measures.streams(Steady(), 2, 1, 1)["ms_per_token"] is None


@pytest.mark.parametrize(
    ("chunks", "cause"),
    [([{"error": {"message": "out of memory"}}], "out of memory"), ([], "usage")],
)
def test_a_failed_reply_gives_no_figure(chunks, cause):
    with other_server(*chunks) as url, pytest.raises(BenchError, match=cause):
        Client(url, "any", None).chat([], 3)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [([], "cannot reach"), (["--quantize=int8"], "for a local model"), (["--rounds=0"], "from 1")],
)
def test_a_mistake_is_explained(flags, cause):
    result = bench(f"http://127.0.0.1:{free_port()}", *flags)
    assert (result.returncode != 0, cause in result.stderr, result.stdout) == (True, True, "")
