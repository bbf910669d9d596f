"""What the last release promised, as tables of named facts in records/, which record.py writes.

A later version may add facts, but neither remove nor change one.
"""
