"""Turns a packed adapter back into a folder that PEFT loads: the inverse of `reading/` and `text/`."""
