"""What runs where: plan, cache and workers."""
