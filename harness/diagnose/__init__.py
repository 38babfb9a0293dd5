"""Only after a failure: which stage holds the fault, and what the files suggest."""
