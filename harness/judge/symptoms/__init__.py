"""The ways in which one case can fail, a module each."""
