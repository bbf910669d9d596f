"""Provides what the services need to face a network: the server, keys, fairness among tenants, metrics and logs."""
