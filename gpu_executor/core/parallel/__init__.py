"""One model on several ranks. Rank 0 has the scheduler and draws the tokens, and the others do as it says."""
