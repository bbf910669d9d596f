from tests.support.served import loradock, served  # noqa: F401
