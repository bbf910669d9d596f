"""Defines the limits on a JSON answer's strings, which the front writes into a grammar and the engine enforces."""
