"""Restores models, optimizers and other objects from a checkpoint."""
