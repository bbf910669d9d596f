"""The last release's digests and answers, as tables of named facts in records/, which record.py writes.

A later version may add facts, but neither remove nor change one.
"""
