from testkit.clients import served  # noqa: F401
