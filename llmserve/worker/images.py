"""Decodes a task's images, and fits its reply to the context that they leave."""

import io

import PIL.Image
import PIL.ImageOps
from msgspec.structs import replace

from llmserve.protocol.errors import ContextExceeded, InvalidRequest, too_long
from llmserve.protocol.tasks import Generate

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_MAX_PIXELS = 32 * 10**6


def decode(data: bytes, number: int) -> PIL.Image.Image:
    """Returns the image upright and in RGB, on white where it is transparent."""
    too_large = InvalidRequest(f"Image {number} is above the limit of {_MAX_PIXELS} pixels.")
    try:
        image = PIL.Image.open(io.BytesIO(data), formats=_FORMATS)  # Reads only the header.
        if image.width * image.height > _MAX_PIXELS:
            raise too_large
        upright = PIL.ImageOps.exif_transpose(image).convert("RGBA")
    except PIL.Image.DecompressionBombError as error:
        raise too_large from error
    except (OSError, ValueError, SyntaxError) as error:
        message = f"Image {number} is not a whole PNG, JPEG, WebP or GIF file."
        raise InvalidRequest(message) from error
    opaque = PIL.Image.new("RGB", upright.size, "white")
    opaque.paste(upright, mask=upright)
    return opaque


def fitted(task: Generate, prompt_tokens: int, context_length: int) -> Generate:
    """Lowers the task's `max_tokens` if it may, or raises `ContextExceeded`."""
    room = context_length - prompt_tokens
    if room < (1 if task.fit_context else task.max_tokens):
        asked = "" if task.fit_context else f", and you asked for {task.max_tokens} more"
        size = f"with their images your messages came to {prompt_tokens} tokens{asked}"
        raise ContextExceeded(too_long(context_length, size))
    return replace(task, max_tokens=min(task.max_tokens, room))
