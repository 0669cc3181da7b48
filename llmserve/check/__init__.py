"""Tries a running server as a client would, for `llmserve check`.

A check asserts only what a server must do for any model, however poorly that model answers. It
returns a sentence that says what it saw, or raises `Failed` or `NotApplicable`.
"""
