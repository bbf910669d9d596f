"""Names, versions and pins, and how they are kept in a back end. See docs/storage.md."""
