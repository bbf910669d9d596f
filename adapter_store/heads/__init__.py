"""Reads what makes an adapter a classifier or an embedding adapter: its task head."""
