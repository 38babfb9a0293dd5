"""Runs a suite's cases through the reference and then each candidate, in workers and through the cache."""
