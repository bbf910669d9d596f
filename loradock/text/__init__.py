"""Prepares text for a model, as far as both the store and the executor need to."""
