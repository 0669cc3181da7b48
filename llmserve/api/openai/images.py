"""Decodes a request's images, which must be data URLs. Nothing is ever fetched."""

import base64
import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, WithJsonSchema

from llmserve.api.parsing import unsupported

_MAX_IMAGE_BYTES = 20 * 2**20
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,", re.IGNORECASE)


def _decode(url: Any) -> bytes:
    if not isinstance(url, str):
        raise ValueError("expected a string")
    if not (header := _DATA_URL.match(url)):
        raise unsupported("URLs are not fetched; send the image as a base64 data URL")
    data = base64.b64decode("".join(url[header.end() :].split()), validate=True)
    if len(data) > _MAX_IMAGE_BYTES:
        raise ValueError(f"the image is above the limit of {_MAX_IMAGE_BYTES} bytes")
    return data


DataUrl = Annotated[bytes, BeforeValidator(_decode), WithJsonSchema({"type": "string"})]
Detail = Literal["auto", "low", "high", "original"]
