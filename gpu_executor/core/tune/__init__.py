"""`loradock tune`: finds the fastest launch settings for one model on this device."""
