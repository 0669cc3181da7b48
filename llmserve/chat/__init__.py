"""Messages, chat templates, and how a model writes tool calls and reasoning."""
