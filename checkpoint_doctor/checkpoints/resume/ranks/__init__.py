"""Rewrites a checkpoint's sections to be the ones that this rank needs. `rank_state` runs these in order."""
