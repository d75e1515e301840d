"""The routes, metrics and members that an earlier release made public keep working."""

import operator

from prometheus_client.parser import text_string_to_metric_families

from callwright.serve.api.app import create_app
from tests.interface import PINNED
from tests.serve.api.bodies import CHAT, body_for


def test_every_route_is_served():
    served = {f"{method} {route.path}" for route in create_app().routes for method in route.methods}
    assert set(PINNED["routes"]) <= served


def test_every_metric_keeps_its_type_and_labels(http):
    http.post(CHAT, json=body_for(CHAT)).raise_for_status()  # some series begin with a request
    served = {
        family.name: {
            "type": family.type,
            "labels": sorted({label for one in family.samples for label in one.labels} - {"le"}),
        }
        for family in text_string_to_metric_families(http.get("/metrics").text)
    }
    assert {name: served.get(name) for name in PINNED["metrics"]} == PINNED["metrics"]


def test_props_keeps_its_fields(http):
    props = http.get("/props").json()
    assert set(PINNED["props"]) <= {*props, *(f"load.{name}" for name in props["load"])}


def test_an_engine_keeps_its_attributes(engine):
    names = "options", "default_sampling", "tokenizer.encode", "checkpoint"
    assert all(operator.attrgetter(*names)(engine))
