"""Keeps the store's data in a folder or in S3, behind one small interface."""
