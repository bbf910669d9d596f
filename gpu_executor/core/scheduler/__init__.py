"""What runs when: requests, slots, KV pages and the step loop, in plain Python."""
