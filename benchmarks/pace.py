"""Holds what the paced core and the benchmarks that drive it must agree on."""

STEP_SECONDS = 0.02
CONTEXT = 32_768
# A request's `max_tokens` chooses its reply. Any other value gets filler, at the steps' pace.
INSTANT_TOKENS = 16
"""Up to this many tokens come with no wait between the steps."""
CALL_TOKENS = 300
"""This gets the tool call, with no wait between the steps."""
