"""Serves the executor's RPCs. Start with front.py, which takes a request through the other files."""
