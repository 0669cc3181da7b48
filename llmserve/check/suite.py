"""Finds a server's models, and runs the checks that apply to each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from urllib.parse import quote

from msgspec import Struct

from llmserve.check.embeddings import check_embeddings
from llmserve.check.long_prompt import check_long_prompt
from llmserve.check.metrics import check_cancelling, check_metrics
from llmserve.check.model import Entry, Model
from llmserve.check.outcomes import Failed, NotApplicable, Outcome, Result
from llmserve.check.replies import decode
from llmserve.check.sampling import check_seeds, check_stop_strings, check_streaming
from llmserve.check.scoring import check_scores
from llmserve.check.server import ErrorReply, Server, Unreachable
from llmserve.check.structure import check_schema, check_thinking, check_tool_loop
from llmserve.errors import UsageError

_Check = Callable[[Model], str]

_FOR_GENERATION: dict[str, _Check] = {
    "streaming": check_streaming,
    "stop strings": check_stop_strings,
    "seeds": check_seeds,
    "schema": check_schema,
    "tool loop": check_tool_loop,
    "thinking": check_thinking,
    "cancelling": check_cancelling,
}
_FOR_EMBEDDING: dict[str, _Check] = {"embeddings": check_embeddings}
_FOR_SCORING: dict[str, _Check] = {"scores": check_scores}


class _Listing(Struct):
    data: list[Entry]


def find_models(server: Server, names: Sequence[str]) -> list[Model]:
    """Returns the named models, or else all. Raises `UsageError` if no check could run."""
    listed = {entry.id: entry for entry in _list(server)}
    if not (names or listed):
        raise UsageError(f"{server.url} serves no language or embedding model")
    models = []
    for name in dict.fromkeys(names or listed):
        try:  # A single version of a model has a name too, which is not listed.
            entry = listed.get(name) or decode(server.get(f"/v1/models/{quote(name)}"), Entry)
        except Failed as error:
            others = ", ".join(listed) or "none"
            raise UsageError(f"the server has no model '{name}'; it has {others}") from error
        scores = "classify" in entry.capabilities
        models.append(Model(server, name, entry.max_model_len, entry.formats, classifies=scores))
    return models


def run_checks(model: Model, prompt_tokens: int) -> Iterator[Result]:
    model = replace(model, embeds=_embeds(model))
    own = _FOR_SCORING if model.classifies else _FOR_EMBEDDING if model.embeds else _FOR_GENERATION
    checks: dict[str, _Check] = own | {
        "long prompt": partial(check_long_prompt, max_tokens=prompt_tokens),
        "metrics": check_metrics,
    }
    for name, check in checks.items():
        try:
            outcome, detail = Outcome.PASSED, check(model)
        except Failed as error:
            outcome, detail = Outcome.FAILED, str(error)
        except NotApplicable as error:
            outcome, detail = Outcome.NOT_APPLICABLE, str(error)
        yield Result(name, outcome, _one_line(detail))


def _list(server: Server) -> list[Entry]:
    try:
        return decode(server.get("/v1/models"), _Listing).data
    except Failed as error:
        match error:
            case Unreachable():
                problem = f"cannot be reached ({error.__cause__}): check --url"
            case ErrorReply(status=401 | 403):
                problem = "refused the key: give a valid one as --api-key or LLMSERVE_API_KEY"
            case ErrorReply(status=404):
                problem = "has no /v1/models: give the server's address, with no route after it"
            case _:
                problem = f"did not list its models as llmserve does. {error}"
        raise UsageError(_one_line(f"{server.url} {problem}")) from error


def _embeds(model: Model) -> bool:
    """/v1/models does not tell an embedding model from one that only lacks a chat template."""
    if model.formats or model.classifies:
        return False
    try:
        model.complete("Hello.", max_tokens=1)
    except ErrorReply as error:
        return (error.status, error.error.param) == (400, "model")
    except (Failed, NotApplicable):
        return False  # The checks will meet the same error, and report it.
    return False


def _one_line(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text).strip()
