"""Manifests, audio and probes: the inputs of a suite."""
