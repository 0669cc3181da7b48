"""Checks streaming, stop strings and seeds, each by comparing two replies of the same model.

A GPU's arithmetic depends on what else is in the batch, so now and then two such replies differ
with nothing at fault. A comparison therefore fails only if it fails every time.
"""

from functools import partial

from llmserve.check.model import Model
from llmserve.check.outcomes import Failed, NotApplicable, excerpt

_ATTEMPTS = 3
_COUNTING = "Count from one to twenty in words: one, two, three,"
_TOKENS = 24
# Speculative decoding may put a few tokens in one chunk, but not this many.
_TOKENS_IN_A_CHUNK = 16
_STOP_LENGTH = 5
_SEEDS = range(1, 7)
# These make even a confident model's samples differ, whatever its own defaults are.
_RANDOM = {"temperature": 2, "top_p": 1, "top_k": 0, "max_tokens": 10}


def check_streaming(model: Model) -> str:
    generate = partial(model.generate, _COUNTING, temperature=0, max_tokens=_TOKENS)
    for _ in range(_ATTEMPTS):
        whole, streamed = generate(), generate(stream=True)
        tokens = streamed.usage.completion_tokens
        if (most := max(tokens, whole.usage.completion_tokens)) > _TOKENS:
            raise Failed(f"The reply has {most} tokens, though 'max_tokens' is {_TOKENS}.")
        if tokens >= _TOKENS_IN_A_CHUNK and streamed.text_chunks < 2:
            raise Failed(f"{tokens} tokens arrived in {streamed.text_chunks} chunk of text.")
        if (whole.reasoning, whole.content) == (streamed.reasoning, streamed.content):
            if streamed.text_chunks < 2:
                raise NotApplicable(f"The model wrote only {excerpt(whole.text)}, in one chunk.")
            return (
                f"{streamed.text_chunks} chunks make the unstreamed reply, {excerpt(whole.text)}."
            )
    raise Failed(
        f"The stream has {excerpt(streamed.text)}, but the reply is {excerpt(whole.text)}."
    )


def check_stop_strings(model: Model) -> str:
    # Stop strings do not apply to reasoning, and a raw completion has none.
    send = model.complete if model.reasoning else model.generate
    generate = partial(send, _COUNTING, temperature=0, max_tokens=_TOKENS)
    for _ in range(_ATTEMPTS):
        whole = generate().content
        if len(whole) < 2 * _STOP_LENGTH:
            raise NotApplicable(
                f"The model wrote only {excerpt(whole)}, which is too short to cut."
            )
        stop = whole[len(whole) // 2 :][:_STOP_LENGTH]
        expected = whole.partition(stop)[0]
        replies = [generate(stop=[stop], stream=stream) for stream in (False, True)]
        if any(stop in reply.content for reply in replies):
            raise Failed(f"The reply has the stop string {excerpt(stop)} in it.")
        wrong = [r for r in replies if (r.content, r.finish_reason) != (expected, "stop")]
        if not wrong:
            return f"The reply ended just before {excerpt(stop)}, streamed and unstreamed."
    got = f"{excerpt(wrong[0].content)} and '{wrong[0].finish_reason}'"
    raise Failed(f"The stop string {excerpt(stop)} gave {got}, not {excerpt(expected)} and 'stop'.")


def check_seeds(model: Model) -> str:
    generate = partial(model.generate, "Invent a name for a planet.", **_RANDOM)
    repeated = []
    for seed in _SEEDS:
        first, second = (generate(seed=seed).text for _ in range(2))
        if first == second:
            repeated.append(first)
        if len(set(repeated)) > 1:
            return "The same seed gave the same sample, and another seed gave another."
    if len(repeated) > len(_SEEDS) / 2:
        raise Failed(f"Different seeds all gave {excerpt(repeated[0])}, even at temperature 2.")
    raise Failed(f"Only {len(repeated)} of {len(_SEEDS)} seeds gave the same sample twice.")
