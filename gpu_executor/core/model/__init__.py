"""One decoder for every family, and its weights."""
