"""Brings an adapter from the store into the host cache, from where the engine copies it to a slot."""
