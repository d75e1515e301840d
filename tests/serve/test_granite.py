"""The default model, started as a user would start it, through the official client."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import WEATHER, client_for, launched

pytestmark = pytest.mark.slow

PORTO = {"role": "user", "content": "What is the weather in Porto?"}
SYSTEM = {"role": "system", "content": "You are a concise assistant."}


@pytest.fixture(scope="module")
def client(granite):
    with launched("--quantize=int8", "--max-context=1024", "--max-batch=2") as url:
        yield client_for(url)


def ask(client, messages, **fields):
    fields = {"model": "any", "temperature": 0, "max_tokens": 80} | fields
    with client.chat.completions.stream(messages=messages, **fields) as stream:
        return stream.get_final_completion()


def test_the_example_in_the_readme(client, capsys):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    example = re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1]
    exec(example.replace("http://127.0.0.1:8000/v1", str(client.base_url)), {})
    assert capsys.readouterr().out == example.rpartition("  # ")[2]


def test_a_streamed_answer(client):
    question = {"role": "user", "content": "Name the capital of Portugal, in one word."}
    (choice,) = ask(client, [question]).choices
    assert "Lisbon" in choice.message.content
    assert choice.finish_reason == "stop"


@pytest.mark.parametrize("head", [[], [SYSTEM]], ids=["alone", "with a system message"])
def test_a_tool_round_trip(client, head):
    usage = {"stream_options": {"include_usage": True}}
    first = ask(client, [*head, PORTO], tools=[WEATHER], **usage)
    (choice,) = first.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Porto"}
    assert not choice.message.content

    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "fog"}'}
    history = [*head, PORTO, choice.message.model_dump(), result]
    second = ask(client, history, tools=[WEATHER], **usage)
    assert "17" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 16


def test_forced_calls_that_the_model_had_no_cause_to_make_are_valid(client, shared):
    check = [sys.executable, shared / "checks" / "forced_calls.py", "--prompts=2"]
    result = subprocess.run([*check, str(client.base_url)], capture_output=True, text=True)
    assert result.stdout.strip() == "named 6/6, required 2/2"
