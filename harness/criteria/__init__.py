"""What counts as close enough. Running reads it to know where to look closer, and judging applies it."""
