"""The cache, worker processes and Dask. It runs keyed functions, and knows nothing of models."""
