"""Answers with a structure: constraints, tool calls and reasoning."""
