"""One module per tensor contract: a request goes in, deltas come out."""
