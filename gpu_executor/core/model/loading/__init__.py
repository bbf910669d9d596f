"""Reads a checkpoint, takes this rank's shard of each tensor, and hands it to a weight format in linear.py."""
