"""Keeps what outlives a request, in SQLite or in a Valkey that frontends share."""
