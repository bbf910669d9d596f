"""Drafts tokens on the host, so that a step can check several for each request. It is plain Python.

speculator.py  decides, for each step, which requests get how many drafts
drafter.py     guesses one request's next tokens, from its grammar, its own text and its adapter's habits
habits.py      keeps what a tenant's earlier answers on one version have shown
costs.py       measures how much longer a wider step takes

A sample depends on seed and position alone. So a step samples after every drafted token, and the request keeps its
samples for as long as they equal the drafts. That is exact, however good or bad the drafts are.

Tokens are held as the characters of a `str` here, whose searches and slices run in C.
"""
