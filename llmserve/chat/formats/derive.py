"""Reads how a model marks its reasoning and its text, from what its chat template renders."""

import re
from collections.abc import Iterator

from llmserve.chat.formats.description import Patterns, ReasoningFormat, ReplyFormat
from llmserve.chat.formats.known import MISTRAL_THINK, THINK
from llmserve.chat.formats.patterns import squeezed, without_prefix, without_suffix
from llmserve.chat.formats.samples import CONTENT, FIRST_NAME, REASONING, Arguments, Samples


def derive_reasoning(samples: Samples) -> tuple[ReasoningFormat | None, str]:
    """Returns the markers, and where they were found."""
    if found := _from_history(samples):
        return found, "rendered turns"
    return next(((found, "the prompt") for found in _from_prompts(samples)), (None, ""))


def derive_text(samples: Samples, reasoning: ReasoningFormat | None) -> ReplyFormat:
    """Returns the format of a reply that has no tool calls."""
    before, found, after = body_of(samples.reply(CONTENT), reasoning).partition(CONTENT)
    if not found:
        return ReplyFormat(reasoning=reasoning)
    # A template that ignores `add_generation_prompt` ends every conversation with the header.
    if samples.header.strip() and (rest := without_suffix(after, samples.header)) is not None:
        after = rest
    opens = (before.lstrip("\n"),) if before.strip() else ()
    closes = endings_of(samples, after, samples.whole_reply(CONTENT, None))
    return ReplyFormat(None, reasoning, opens, tuple(text for text in closes if text.strip()))


def body_of(reply: str | None, reasoning: ReasoningFormat | None) -> str:
    """Takes away the empty reasoning that many templates write before a reply that has none."""
    reply = reply or ""
    for marker in (reasoning.open, reasoning.close) if reasoning else ():
        rest = without_prefix(reply, marker)
        reply = reply if rest is None else rest
    return reply


def endings_of(samples: Samples, ending: str, whole_reply: str | None) -> Patterns:
    """Returns the ways in which a reply may end, given how the template ends one.

    Where the template wrote no end token that the model has, any of its last markers may be one.
    """
    if samples.has_end_token(whole_reply):
        return (ending,)
    starts = [marker.start() for marker in reversed(samples.lexer.markers(ending))]
    return tuple(dict.fromkeys([ending, *(ending[:start].rstrip() for start in starts)]))


def _from_history(samples: Samples) -> ReasoningFormat | None:
    """Compares turns that have reasoning with turns that have none.

    Qwen3 renders `<think>R</think>C`, so what stands before R opens reasoning. What closes it is
    what stands between R and C, less whatever precedes C anyway, such as gpt-oss's `final` header.
    """
    lexer = samples.lexer
    pairs = []  # Each has what comes between reasoning and a part, and what comes without it.
    before = None
    turns: list[tuple[str, list[Arguments], str]] = [(CONTENT, [], CONTENT), ("", [{}], FIRST_NAME)]
    for content, calls, part in turns:
        reasoned, plain = (samples.reply(content, text, *calls) or "" for text in (REASONING, None))
        if found := re.match(f"(?s)(.*?){REASONING}(.*?){part}", reasoned):
            before = found[1] if before is None else before
            pairs.append((found[2], plain.partition(part)[0]))
    if before is None:
        return None
    header = lexer.split(samples.header)
    ends_in_marker = header[-1][0] if header and header[-1]["marker"] else ""
    opened = (
        before.lstrip("\n") if before.strip() else samples.after_header("high") or ends_in_marker
    )
    closes = [without_suffix(after, plain) for after, plain in pairs]
    if len(pairs) == 2:
        closes.append(lexer.common_prefix(pairs[0][0], pairs[1][0]))
    closes.append(lexer.trigger(pairs[0][0]))
    closed = next(filter(None, closes), "")
    return ReasoningFormat(opened, closed) if opened.strip() and closed.strip() else None


def _from_prompts(samples: Samples) -> Iterator[ReasoningFormat]:
    """Yields guesses, best first, for a template that never renders earlier reasoning."""
    lexer = samples.lexer
    on, off = samples.after_header("high"), samples.after_header("none")
    header = lexer.markers(samples.header)
    # Turned off, reasoning is closed by the prompt, perhaps after being opened.
    if squeezed(on) != squeezed(off) and (markers := lexer.markers(off)):
        last = markers[-1]
        opened = on or off[: last.start()] or (header[-1][0] if header else "")
        if opened.strip() and not off[last.end() :].strip():
            yield ReasoningFormat(opened, last[0])
    # A template may cut earlier replies at the closing marker, or the prompt may open reasoning.
    opened = next((marker[0] for marker in lexer.markers(on)), "")
    for close in dict.fromkeys(marker[0] for marker in lexer.markers(samples.renderer.source)):
        if (opened or "/" in close) and close != opened and samples.drops_text_before(close):
            yield ReasoningFormat(opened or close.replace("/", ""), close)
    close = re.sub(r"^\W+", r"\g<0>/", opened)
    if opened and samples.vocabulary.added_token(close) is not None:
        yield ReasoningFormat(opened, close)
    # The prompt may show the usual markers, as in instructions to reason between them.
    prompt = (samples.prompt("high") or "") + (samples.prompt("high", has_tools=False) or "")
    yield from (known for known in (THINK, MISTRAL_THINK) if known.open in prompt)
