"""Between text and tokens, for the base and for each adapter's text profile."""
