"""The script that compare-resume runs, in a child, for a workload or a checkpoint. The probe measures it."""
