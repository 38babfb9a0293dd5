"""Results as an HTML page, as Markdown and as terminal text."""
