"""`callwright batch`: its files, and a run that is killed and resumed."""

import json
import signal
import subprocess

import openai
import pytest

from callwright.serve.api.app import HANDLERS
from callwright.serve.batch.files import open_results, read_requests
from callwright.serve.engine import StartupError
from tests.checkpoints import write_checkpoint
from tests.servers import COMMAND, wait_until

CHAT = "/v1/chat/completions"


def line(name, url=CHAT, **body):
    body = {"messages": [{"role": "user", "content": "Olá\u2028"}], "max_tokens": 40} | body
    fields = {"custom_id": name, "method": "POST", "url": url, "body": body}
    return json.dumps(fields, ensure_ascii=False) + "\n"


def read(folder, text, **saving):
    (folder / "in.jsonl").write_text(text, **saving)
    return read_requests(folder / "in.jsonl", HANDLERS)


def test_a_file_from_windows(tmp_path):
    text = line("a") + line("b")
    saved = read(tmp_path, f"\n{text}\n ", encoding="utf-8-sig", newline="\r\n")
    assert saved == read(tmp_path, text.rstrip())
    with pytest.raises(StartupError, match="not UTF-8"):
        read(tmp_path, text, encoding="utf-16")


@pytest.mark.parametrize(
    ("second", "words"),
    [
        (line("a"), "'a' is used twice"),
        (line("b")[:30], "not one whole JSON object"),
        (line("b", "/v1/embeddings"), "url must be one of"),
        (line(2), "must be a string"),
        ('{"messages": []}', "a custom_id, a url and a body"),
    ],
)
def test_a_faulty_line_stops_it_before_it_begins(tmp_path, second, words):
    with pytest.raises(StartupError, match=f"line 2 .*{words}"):
        read(tmp_path, line("a") + second)


def test_a_cut_at_any_byte_loses_and_repeats_nothing(tmp_path):
    requests, path = read(tmp_path, line("a") + line("b")), tmp_path / "out.jsonl"

    def finish():
        with open_results(path, requests) as results:
            for name in [one for one in requests if one not in results.statuses]:
                results.add(requests[name], 200, "req", {"text": "字"})
        return path.read_bytes()

    for end in range(len(whole := finish())):
        path.write_bytes(whole[:end])
        assert finish() == whole


def test_an_output_that_is_not_this_batchs_is_left_as_it_is(tmp_path):
    requests, path = read(tmp_path, line("a")), tmp_path / "out.jsonl"
    with open_results(path, requests) as results:
        results.add(requests["a"], 200, "req", {})
        with pytest.raises(StartupError, match="another batch"), open_results(path, requests):
            pass
    for_another_model = read_requests(tmp_path / "in.jsonl", HANDLERS, "other")
    with pytest.raises(StartupError, match="this model"), open_results(path, for_another_model):
        pass
    edited = read(tmp_path, line("a", max_tokens=1))
    for content in path.read_bytes(), b"My notes", line("a").encode():
        path.write_bytes(content)
        with (
            pytest.raises(StartupError, match=r"line 1 .* not the result"),
            open_results(path, edited),
        ):
            pass
        assert path.read_bytes() == content


@pytest.mark.slow
def test_a_killed_run_resumes_with_the_servers_defaults(tmp_path):
    template = "{{ greeting if enable_thinking is false }}"
    template += "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    model = write_checkpoint(tmp_path / "model", "qwen3", template=template, num_hidden_layers=1)
    lines = [line(str(number), ignore_eos=True, stream=number % 2 == 0) for number in range(200)]
    lines += line("bad", top_p=9), line("own", chat_template_kwargs={"greeting": ""})
    lines += line("messages", "/v1/messages"), line("responses", "/v1/responses", input="Hi")
    read(tmp_path, "".join(lines))
    (tmp_path / "flags.yaml").write_text(
        f"model: {model}\nmax-batch: 2\nstep-tokens: 4\nport: 1\nserved-model-name: tiny\n"
        "default-sampling: {temperature: 0}\n"
        "default-chat-template-kwargs: {greeting: Hi, thinking: off}\n"
    )
    command = [COMMAND, "batch", "--config=flags.yaml", "-i", "in.jsonl", "-o", "out.jsonl"]
    output = tmp_path / "out.jsonl"
    output.write_text(begun := "")
    for stop, status in (signal.SIGTERM, 130), (signal.SIGKILL, -signal.SIGKILL):
        with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as run:
            wait_until(lambda old=begun: run.poll() or output.read_text() != old, 300)
            run.send_signal(stop)
            assert "Traceback" not in run.communicate()[1]
        assert run.returncode == status
        begun = output.read_text()
    assert 0 < begun.count("\n") < len(lines)
    log = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr
    assert "204/204" in log
    assert "of which 1 are errors" in log

    assert output.read_text().startswith(begun)
    results = list(map(json.loads, output.read_text().splitlines()))
    by_id = {one["custom_id"]: one["response"] for one in results}
    assert len(results) == len(by_id) == len(lines)
    assert (by_id["bad"]["status_code"], by_id["bad"]["body"]["error"]["param"]) == (400, "top_p")
    replies = [openai.types.chat.ChatCompletion(**by_id[str(n)]["body"]) for n in range(200)]
    assert len({(one.model, one.choices[0].message.content) for one in replies}) == 1
    assert replies[0].model == "tiny"
    assert by_id["own"]["body"]["usage"]["prompt_tokens"] < replies[0].usage.prompt_tokens
