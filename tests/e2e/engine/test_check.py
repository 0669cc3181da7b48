"""Runs `llmserve check` on a real engine, whose small model gives poor answers."""

from tests.check_table import check_table
from tests.e2e.harness import KEY, llmserve


def test_every_check_that_applies_passes(server):
    output = llmserve("check", "--url", server.url, "--api-key", KEY, "--prompt-tokens", 300)
    print(output)
    table = check_table(output)
    assert {model: len(rows) for model, rows in table.items()} == {"m": 9, "minilm": 3}
    others = [check for rows in table.values() for check in rows if rows[check][0] != "passed"]
    assert others == ["thinking"]
    assert table["m"]["cancelling"][1].startswith("The engine stopped within")
