"""Results to terminal text, JSON, Markdown and HTML."""
