"""What tests and benchmarks share: tiny models, real servers and an engine without a front. It is not shipped."""
