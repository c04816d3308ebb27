"""Thin adapters for Lightning and Transformers."""
