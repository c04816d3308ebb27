"""inspect: what a checkpoint holds. Its checks are in analysis/checkpoint/, since repair uses them too."""
