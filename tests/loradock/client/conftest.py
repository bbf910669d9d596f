from tests.support.clients import served  # noqa: F401
