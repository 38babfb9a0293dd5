"""What the architectures of one kind have in common."""
