"""How a model writes reasoning, text and tool calls.

One `ReplyFormat` gives a reply's grammar, its streaming parser, and its calls' form in a prompt.
`derive` reads it from what a chat template renders, and `check` tests that all of these agree.
"""
