"""What all sides of loradock share: the API's stubs and client, errors, the packed format and model shapes."""

__version__ = "0.1.0"
