"""watch and report: where one run's memory goes."""
