"""Reads the dashboard and the alerts from deploy/."""

import json
import subprocess
from pathlib import Path
from typing import Any

import yaml

GRAFANA = Path(__file__).parents[2] / "deploy/grafana"
PROMETHEUS = GRAFANA.with_name("prometheus")
DASHBOARD = GRAFANA / "dashboards/llmserve.json"


def load(path: Path) -> Any:
    return yaml.safe_load(path.read_text())


def promtool(*arguments: str | Path) -> None:
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


BOARD = json.loads(DASHBOARD.read_text())
PANELS = {panel["title"]: panel["targets"] for panel in BOARD["panels"] if panel["type"] != "row"}
ALERTS = {
    rule["alert"]: rule["expr"]
    for group in load(PROMETHEUS / "alerts.yml")["groups"]
    for rule in group["rules"]
}
