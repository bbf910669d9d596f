from tests.support.served import served  # noqa: F401
