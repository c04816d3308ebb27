"""Saves models, optimizers and other objects as a checkpoint."""
