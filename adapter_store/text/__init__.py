"""Reduces the text files of an adapter's folder to their difference from the base's: the text profile."""
