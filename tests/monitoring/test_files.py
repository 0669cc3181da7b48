"""Checks the dashboard's and the alerts' files, with no server."""

import subprocess
import sys

from tests.monitoring.deployed import ALERTS, DASHBOARD, GRAFANA, PROMETHEUS, load, promtool


def test_the_dashboard_is_what_the_script_builds():
    built = subprocess.check_output([sys.executable, GRAFANA / "build_dashboard.py"], text=True)
    assert built == DASHBOARD.read_text(), "Rebuild it: see docs/dashboards.md"


def test_grafana_knows_the_scrape_interval():
    (source,) = load(GRAFANA / "provisioning/datasources/prometheus.yml")["datasources"]
    interval = load(PROMETHEUS / "prometheus.yml")["global"]["scrape_interval"]
    assert source["jsonData"]["timeInterval"] == interval


def test_promtool_accepts_the_files():
    # A full check would look for the key's file.
    promtool("check", "config", "--syntax-only", PROMETHEUS / "prometheus.yml")
    promtool("check", "rules", "--lint-fatal", PROMETHEUS / "alerts.yml")


def test_the_alerts_fire_when_they_should():
    promtool("test", "rules", PROMETHEUS / "alerts.test.yml")


def test_every_alert_is_tested_both_firing_and_silent():
    tested = {
        (case["alertname"], bool(case["exp_alerts"]))
        for test in load(PROMETHEUS / "alerts.test.yml")["tests"]
        for case in test["alert_rule_test"]
    }
    assert tested == {(name, fires) for name in ALERTS for fires in (True, False)}
