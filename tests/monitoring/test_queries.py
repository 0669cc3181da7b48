"""Runs the dashboard's and the alerts' queries on what llmserve really reports."""

import math
import re
from string import Template

import pytest

from tests.monitoring.deployed import ALERTS, BOARD, PANELS

SELECTOR = re.compile(r"\b((?:llmserve_|vllm:|nv_|process_)\w+|up\b)(\{[^}]*\})?")


def filled(expression: str, model: str = "m") -> str:
    values = {"job": "llmserve", "model": model, "__rate_interval": "5m"}
    return Template(expression).substitute(values)


def values(prometheus, title: str, model: str = "m") -> list[float]:
    queries = (filled(target["expr"], model) for target in PANELS[title])
    return [value for query in queries for _, value in prometheus.query(query)]


@pytest.mark.parametrize("model", ["m", ".*"])
@pytest.mark.parametrize("title", PANELS)
def test_every_query_of_a_panel_has_data(prometheus, title, model):
    for target in PANELS[title]:
        found = prometheus.query(filled(target["expr"], model))
        assert found, target["expr"]
        assert all(math.isfinite(value) for _, value in found), found
        in_legend = set(re.findall(r"{{(\w+)}}", target["legendFormat"]))
        assert any(in_legend <= labels.keys() for labels, _ in found), found


def test_the_variables_offer_the_job_and_the_public_name(prometheus):
    offered = {}
    for variable in BOARD["templating"]["list"]:
        if variable["type"] == "query":
            among, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            found = prometheus.query(filled(among))
            offered[variable["name"]] = {labels[label] for labels, _ in found}
    assert offered == {"job": {"llmserve"}, "model": {"m"}}


def test_choosing_a_model_hides_the_others(prometheus):
    unfiltered = {title for title in PANELS if values(prometheus, title, "another")}
    assert unfiltered == {t for t in PANELS if t.startswith(("Frontend", "TensorRT-LLM", "GPU"))}


def test_replicas_add_up_and_frontends_do_not_double_them(prometheus):
    assert values(prometheus, "TensorRT-LLM queue") == [2 * 12, 2 * 10, 2 * 3]
    assert values(prometheus, "TensorRT-LLM KV cache") == [0.25]
    assert values(prometheus, "GPU memory") == [0.9]


def test_a_clients_error_is_shown_but_is_no_failure(prometheus):
    (outcomes,) = PANELS["Outcomes"]
    found = prometheus.query(filled(outcomes["expr"], ".*") + " > 0")
    assert {labels["outcome"] for labels, _ in found} == {"success", "refused"}
    assert values(prometheus, "Error rate") == [0]


@pytest.mark.parametrize("name", ALERTS)
def test_every_series_that_an_alert_names_exists(prometheus, name):
    selectors = SELECTOR.findall(ALERTS[name])
    assert selectors
    for metric, matchers in selectors:
        # A healthy server has no series for a bad outcome.
        selector = metric + re.sub(r'outcome="(failed|throttled)"', 'outcome!=""', matchers)
        assert prometheus.query(selector), selector


def test_prometheus_evaluates_every_alert(prometheus):
    (group,) = prometheus.get("rules")["groups"]
    assert {rule["name"]: rule["health"] for rule in group["rules"]} == dict.fromkeys(ALERTS, "ok")
