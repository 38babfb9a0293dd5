"""From `equivalence.toml` or flags to a plan: which pipelines run, on which files and cases."""
