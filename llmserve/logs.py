"""Holds the logger of every llmserve process, which writes to standard error."""

import logging
import os

log = logging.getLogger("llmserve")


def configure_logging(level: str) -> None:
    log.handlers = [logging.StreamHandler()]
    log.setLevel(level.upper())
    log.propagate = False
    # Otherwise transformers warns that torch is missing, which only one engine needs.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
