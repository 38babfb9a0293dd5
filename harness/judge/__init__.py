"""Pure functions from traces and goldens to findings."""
