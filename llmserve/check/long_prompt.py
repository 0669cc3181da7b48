"""Checks that a long prompt is read whole, and that one beyond the context is refused, not cut."""

import secrets

from llmserve.check.model import Model
from llmserve.check.outcomes import Failed, NotApplicable
from llmserve.check.server import ErrorReply

_SENTENCE = " The ferry leaves at nine."
_SAMPLE_SENTENCES = 4
# A server that failed to refuse a prompt longer than this would be kept busy for too long.
_LONGEST_OVERFLOW = 2**17


def check_long_prompt(model: Model, max_tokens: int) -> str:
    start = secrets.token_hex(4)  # It keeps an earlier run's prefix cache from doing the work.

    def run(sentences: int) -> int:
        return model.run_prompt(start + _SENTENCE * sentences)

    # Every sentence takes the same number of tokens, so two short prompts predict any other.
    shortest = run(1)
    each = (run(1 + _SAMPLE_SENTENCES) - shortest) // _SAMPLE_SENTENCES
    if each < 1:
        raise Failed("A longer prompt was not counted as more tokens.")
    added = (min(max_tokens, model.context_length * 9 // 10) - shortest) // each
    if added <= _SAMPLE_SENTENCES:
        raise NotApplicable(f"The context has only {model.context_length} tokens.")
    expected, counted = shortest + added * each, run(1 + added)
    if counted < expected - each:
        raise Failed(f"The server read {counted:,} tokens of a prompt of {expected:,}.")

    if model.context_length > _LONGEST_OVERFLOW:
        return f"A prompt of {counted:,} tokens was read whole."
    try:
        run(model.context_length // each + 2)
    except ErrorReply as refusal:
        if refusal.status not in (400, 413):
            raise
        return f"A prompt of {counted:,} tokens was read whole, and one too long was refused."
    raise Failed(f"A prompt beyond the context of {model.context_length:,} tokens was accepted.")
