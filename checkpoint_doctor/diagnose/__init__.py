"""Pure functions from an index or recordings to findings and forecasts."""
