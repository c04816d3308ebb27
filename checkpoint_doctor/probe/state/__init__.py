"""Records training state, for check-resume and diff."""
