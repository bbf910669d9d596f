"""The adapter store: reads, validates, packs, versions and stages adapters."""
