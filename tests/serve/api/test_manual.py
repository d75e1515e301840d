"""The examples and tables in the pages on the API, constraints, tool calls and clients."""

import dataclasses
import json
import os
import re
import subprocess
import tomllib
from pathlib import Path

from callwright.serve.limits import LIMITS
from callwright.toolcalls import DIALECTS, Call, Toolbox, parse
from callwright.toolcalls.dialects import QWEN_XML
from tests.serve.api.bodies import CHAT, body_for
from tests.servers import COMMAND

DOCS = Path(__file__).parents[3] / "docs"
TIDE = QWEN_XML.write([Call("get_tide", {"port": "Porto"})])


def examples(page, language, url=""):
    text = (DOCS / page).read_text().replace("http://127.0.0.1:8000", url)
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_the_three_protocols_force_the_same_call(url, script, capsys):
    script(TIDE)
    (example,) = examples("api.md", "python", url)
    exec(example, {})
    assert capsys.readouterr().out.replace("'", '"') == '{"port": "Porto"}\n' * 3


def test_the_limits_are_those_of_the_server(http):
    rows = re.findall(r"^\| `(\w+)` \| ([\d,]+) \|", (DOCS / "api.md").read_text(), re.MULTILINE)
    stated = {name: int(value.replace(",", "")) for name, value in rows}
    assert stated == dataclasses.asdict(LIMITS) == http.get("/props").json()["request_limits"]


def test_the_grammar_governs_the_answer(http):
    (example,) = examples("constraints.md", "json")
    reply = http.post(CHAT, json=body_for(CHAT, max_tokens=9) | json.loads(example)).json()
    assert reply["choices"][0]["message"]["content"] in ("yes", "no")


def test_each_dialect_reads_its_form():
    rows = re.findall(r"^\| `(\w+)` \|.*?\| `(<.*)`", (DOCS / "tool-calls.md").read_text(), re.M)
    tools = Toolbox([{"name": "f", "parameters": {"properties": {"x": {"type": "integer"}}}}])
    assert [name for name, _ in rows] == list(DIALECTS)
    for name, form in rows:
        parsed = parse(form.replace("\\|", "|"), tools, DIALECTS[name])
        assert (list(parsed.calls), list(parsed.diagnostics)) == ([Call("f", {"x": 1})], [])


def test_the_parse_commands_run(tmp_path):
    (tmp_path / "output.txt").write_text(TIDE)
    (tmp_path / "cases.jsonl").write_text(
        json.dumps({"text": TIDE, "tools": [{"name": "get_tide"}]})
    )
    (example,) = examples("tool-calls.md", "sh")
    environment = os.environ | {"PATH": f"{Path(COMMAND).parent}:{os.environ['PATH']}"}
    output = subprocess.check_output(["sh", "-ec", example], cwd=tmp_path, env=environment)
    assert output.count(b'{"port": "Porto"}') == 2


def test_each_clients_settings_lead_to_its_protocol(http, url):
    (codex,), (opencode,) = (examples("clients.md", kind, url) for kind in ("toml", "json"))
    codex, opencode = tomllib.loads(codex), json.loads(opencode)
    provider = codex["model_providers"][codex["model_provider"]]
    options = opencode["provider"][opencode["model"].partition("/")[0]]["options"]
    exports = "".join(examples("clients.md", "sh", url))
    echo = "echo $ANTHROPIC_BASE_URL/v1/messages $OPENAI_BASE_URL/chat/completions"
    for address in (
        f"{provider['base_url']}/{provider['wire_api']}",
        f"{options['baseURL']}/chat/completions",
        *subprocess.check_output(["sh", "-ec", exports + echo], text=True, env={}).split(),
    ):
        assert address.startswith(url)
        assert http.post(address, json=body_for(address.removeprefix(url))).is_success
