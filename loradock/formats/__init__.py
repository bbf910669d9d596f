"""Defines the forms that an adapter takes: its packed file, its text profile and its layout on the device."""
