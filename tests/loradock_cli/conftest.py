from testkit.clients import loradock, served  # noqa: F401
