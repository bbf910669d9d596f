"""Holds answers to their grammars: compiles each grammar, and makes the token masks of a step."""
