"""Runs one model on several ranks. Rank 0 schedules and samples, and the others do as it says."""
