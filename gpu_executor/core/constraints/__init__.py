"""Makes the token masks that hold answers to their grammars, allowed tokens and banned words."""
