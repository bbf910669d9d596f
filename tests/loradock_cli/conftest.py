from tests.support.clients import loradock, served  # noqa: F401
