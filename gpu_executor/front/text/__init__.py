"""Turns text into tokens and back, for the base and for each adapter's text profile."""
