"""Writes the zip that torch.save writes, with each tensor streamed from where it is."""
