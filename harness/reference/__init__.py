"""Loads what was trained, checks that it is sound, and records what it does."""
