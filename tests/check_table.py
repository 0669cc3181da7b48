"""Reads the table that `llmserve check` prints."""

import re
from collections import defaultdict

_ROW = re.compile(r"(?m)^(\S+)  +(\S.*?)  +(passed|FAILED|not applicable)  +(.*)$")


def check_table(output):
    """Maps each model to its checks, and each check to its outcome and detail."""
    table = defaultdict(dict)
    for model, check, outcome, detail in _ROW.findall(output):
        table[model][check] = outcome, detail
    return table
