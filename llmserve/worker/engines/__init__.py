"""One module per engine. Only the chosen one is ever imported."""
