"""Loading a repository's models into Triton, and offering those that generate text."""

import asyncio
import logging
import re
from pathlib import Path

from jinja2 import TemplateError

from llmserve.backends.steps import StepBackend
from llmserve.repository.reader import public_names
from llmserve.serving.catalog import Catalog
from llmserve.serving.model import Prompting, ServedModel
from llmserve.triton.client import TritonClient
from llmserve.triton.errors import TritonError
from llmserve.triton.process import is_plain

log = logging.getLogger("llmserve")

# What Triton wraps around a backend's own words.
_TRITON_WRAPPING = re.compile(
    r"^.*?TritonModelException: | At: /.*$|^load failed for .*? is at \w+ state: "
)


async def load_models(
    triton: TritonClient, repository: Path, catalog: Catalog, prompting: Prompting
) -> None:
    """One broken model doesn't stop the others. Raises `TritonError` if none can be served."""
    faults = []
    # One at a time: vLLM sizes its cache by the GPU memory that is free when it starts.
    for name in sorted(await triton.states()):
        try:
            await _load(triton, catalog, name, prompting)
        except (TritonError, ValueError, TemplateError) as error:
            faults.append(f"{name}: {_TRITON_WRAPPING.sub('', str(error))}")
            catalog.add_broken(public_names(repository / name))
    if not catalog.listed:
        nothing = 'the repository has no model with `backend: "llmserve"` in its config.pbtxt'
        raise TritonError("; ".join(faults) or nothing)
    for fault in faults:
        log.warning("Not serving %s", fault)
    catalog.loading = False


async def _load(triton: TritonClient, catalog: Catalog, name: str, prompting: Prompting) -> None:
    if not is_plain(name):
        raise TritonError("rename its folder, using only letters, digits, '.', '_' and '-'")
    await triton.load(name)
    if not await StepBackend.serves(triton, name):
        log.warning("%s: loaded, but not on the llmserve backend, so it has no OpenAI routes", name)
        return
    backend = await StepBackend.connect(triton, name)
    try:
        catalog.add(await asyncio.to_thread(ServedModel, backend, prompting), alias=name)
    except (ValueError, TemplateError):
        backend.close()
        await triton.unload(name)
        raise
    log.info(
        "%s: ready, with a context of %d tokens", backend.card.names[0], backend.card.context_length
    )
