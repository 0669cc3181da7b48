"""Defines the command line. Each command parses its arguments, calls something, and prints."""
