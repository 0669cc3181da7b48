"""Serves /v1/responses, and the responses that it has stored."""
