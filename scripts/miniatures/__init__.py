"""Tiny trained checkpoints of the real model classes.

Each model's module has `make(folder)`, which trains and saves it, and `check(folder)`, which loads it
again with the Auto classes and prints its score.
"""
