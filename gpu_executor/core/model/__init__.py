"""Runs the forward pass of every model family with one decoder, and loads its weights."""
