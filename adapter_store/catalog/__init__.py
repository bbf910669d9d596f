"""Keeps names, versions and pins in a back end. docs/storage.md describes what is stored."""
