"""Turns a chat's images into tokens for its prompt, and into inputs for the vision tower."""
