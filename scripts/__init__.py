"""Scripts that make the repository's clips and test models. Run them with `python -m scripts.NAME`."""
