"""The measured side of compare-resume for a workload or a checkpoint."""
