"""What a company's tools read: the picker's gauges, dashboards, JSON logs and traces."""

import contextlib
import datetime
import json
import re
from pathlib import Path

import promql_parser
import pytest
import yaml
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families
from starlette.requests import Request
from starlette.responses import Response

from callwright.serve.telemetry.logs import JsonFormatter
from tests.serve.server.clients import CHAT, ask, endless, sent
from tests.servers import HTTP, metrics_of, serving, wait_until

FOLDER = Path(__file__).parents[3] / "deploy/monitoring"
TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


def test_the_gauges_of_the_inference_extension_need_no_key_only_by_the_flag(start, engine):
    assert HTTP.get(f"{start(api_key='k').url}/metrics").status_code == 401
    url, limits = start(api_key="k", public_metrics=True).url, engine.limits
    assert HTTP.get(f"{url}/props").status_code == 401
    with contextlib.ExitStack() as stack:
        for _ in range(limits.max_batch + 2):
            stack.enter_context(contextlib.closing(sent(url, CHAT, endless(), {"x-api-key": "k"})))
        wait_until(lambda: metrics_of(url)["vllm:num_requests_waiting"] == 2)
        wait_until(lambda: metrics_of(url)["vllm:num_requests_running"] == limits.max_batch)
        metrics = metrics_of(url)
    assert limits.max_batch / limits.page_count <= metrics["vllm:kv_cache_usage_perc"] <= 1
    assert metrics[f"vllm:cache_config_info {limits.page_size} {limits.page_count}"] == 1
    wait_until(lambda: metrics_of(url)["finishes_total abort"] == limits.max_batch + 2)
    wait_until(lambda: metrics_of(url)["vllm:kv_cache_usage_perc"] == 0)


def test_stages_lengths_and_finishes(url):
    usage = ask(url, n=2, limit=5, ignore_eos=True).json()["usage"]
    metrics = metrics_of(url)
    assert metrics["prompt_length_tokens_sum"] == usage["prompt_tokens"]
    assert (metrics["output_length_tokens_sum"], metrics["finishes_total length"]) == (10, 2)
    stages = metrics["queue_seconds_sum"], metrics["prefill_seconds_sum"]
    assert 0 < min(stages) <= sum(stages) < metrics["first_token_seconds_sum"]


def test_every_metric_and_label_of_the_dashboard_and_the_alerts_exists(url):
    ask(url).raise_for_status()
    served = {}
    for family in text_string_to_metric_families(HTTP.get(f"{url}/metrics").text):
        for sample in family.samples:
            served[sample.name] = set(sample.labels)
    panels = json.loads((FOLDER / "dashboard.json").read_text())["panels"]
    (group,) = yaml.safe_load((FOLDER / "alerts.yaml").read_text())["groups"]
    queries = [target for panel in panels for target in panel["targets"]] + group["rules"]
    for query in (one["expr"].replace("$__rate_interval", "1m") for one in queries):
        selectors = list(selectors_in(promql_parser.parse(query)))
        grouped = set(re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query))))
        assert selectors
        for one in selectors:
            assert grouped | {each.name for each in one.matchers.matchers} <= served[one.name]


def selectors_in(node):
    if isinstance(node, promql_parser.VectorSelector):
        yield node
    children = (getattr(node, name, None) for name in ("lhs", "rhs", "expr", "vector_selector"))
    for child in filter(None, [*children, *getattr(node, "args", ())]):
        yield from selectors_in(child)


@pytest.mark.parametrize(
    ("given", "is_kept"), [('a"b\\-1', True), ("a b", False), ("x" * 999, False)]
)
def test_a_json_log_has_the_date_and_the_callers_id(url, caplog, monkeypatch, given, is_kept):
    monkeypatch.setattr(caplog.handler, "formatter", JsonFormatter(log_prompts=False))
    reply = ask(url, CHAT, {"x-request-id": given}, limit=3, ignore_eos=True)
    wait_until(lambda: "request_id" in caplog.handler.stream.getvalue())
    entry = json.loads(caplog.handler.stream.getvalue().splitlines()[-1])
    assert entry["request_id"] == reply.headers["x-request-id"]
    assert (entry["request_id"] == given) == is_kept
    assert (entry["status"], entry["output"], entry["finish"]) == (200, 3, {"length": 1})
    age = datetime.datetime.now(datetime.UTC) - datetime.datetime.fromisoformat(entry["time"])
    assert abs(age) < datetime.timedelta(minutes=10)


def test_a_collector_gets_each_stage_under_the_callers_span(start, caplog, monkeypatch):
    spans, resource = [], []
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.name=llm")

    async def collector(scope, receive, send):
        if scope["type"] == "http" and scope["path"] == "/v1/traces":
            batch = ExportTraceServiceRequest.FromString(await Request(scope, receive).body())
            spans.extend(batch.resource_spans[0].scope_spans[0].spans)
            resource.extend(batch.resource_spans[0].resource.attributes)
            await Response()(scope, receive, send)

    with serving(collector) as endpoint:
        server = start(otlp_endpoint=endpoint)
        for header in (
            f"00-{TRACE}-{PARENT}-01",
            f"00-{TRACE}-{PARENT}-00",
        ):  # the second is unsampled
            ask(server.url, CHAT, {"traceparent": header}, text="SECRET", limit=4, ignore_eos=True)
        server.close()
    *stages, whole = spans
    assert [one.name for one in spans] == ["queue", "prefill", "decode", f"POST {CHAT}"]
    assert (whole.trace_id.hex(), whole.parent_span_id.hex()) == (TRACE, PARENT)
    assert {one.parent_span_id for one in stages} == {whole.span_id}
    times = [time for one in stages for time in (one.start_time_unix_nano, one.end_time_unix_nano)]
    assert (times := [whole.start_time_unix_nano, *times, whole.end_time_unix_nano]) == sorted(
        times
    )
    assert {one.key: one.value.int_value for one in whole.attributes}[
        "gen_ai.usage.output_tokens"
    ] == 4
    assert f"trace={TRACE}" in caplog.text
    assert "SECRET" not in str(spans)
    assert {one.key: one.value.string_value for one in resource}["service.name"] == "llm"
