"""Sends llmserve's log to standard error."""

import logging
import os


def configure_logging(level: str) -> None:
    log = logging.getLogger("llmserve")
    log.handlers = [logging.StreamHandler()]
    log.setLevel(level.upper())
    log.propagate = False
    # Otherwise transformers warns that torch is missing, which the frontend never needs.
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
