"""Reads, validates, packs, versions and stages adapters."""
