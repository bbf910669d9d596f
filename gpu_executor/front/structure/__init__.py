"""Holds answers to a structure, and takes them apart: constraints, tool calls and reasoning."""
