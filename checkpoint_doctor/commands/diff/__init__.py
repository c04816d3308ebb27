"""diff: how two checkpoints, or two recorded runs, differ."""
