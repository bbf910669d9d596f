"""Reads PEFT's files and decides what to pack. Every oddity of PEFT ends here."""
