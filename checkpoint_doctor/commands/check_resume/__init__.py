"""check-resume: whether a resume continues the run. verdict.py decides what is exact."""
