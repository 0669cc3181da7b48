"""Defines what a protocol, such as OpenAI's or KServe's, gives to the application."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI

from llmserve.api.auth import AccessPolicy, ApiGroup
from llmserve.api.errors import ErrorBody
from llmserve.api.handler import AppState
from llmserve.api.inference import InferenceRoute


@dataclass(frozen=True)
class HttpProtocol:
    prefix: str
    """Every path that starts with this gets the protocol's errors, even a path with no route."""
    error_body: ErrorBody
    routes: Sequence[InferenceRoute[Any]] = ()
    add_other_routes: Callable[[FastAPI, AppState, AccessPolicy], None] = lambda *_: None
    api_group: Callable[[str], ApiGroup] = lambda _: "inference"
    """Returns a path's group for `--openai-restricted-api`."""
