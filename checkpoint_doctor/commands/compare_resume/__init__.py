"""compare-resume: why a resume needs more memory, and which fix removes that."""
