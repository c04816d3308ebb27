"""Finds the model, the optimizer and the rest in a checkpoint's tree."""
