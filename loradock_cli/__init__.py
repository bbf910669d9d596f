"""The `loradock` command."""
