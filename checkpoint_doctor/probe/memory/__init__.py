"""Measures memory: the meters, the peaks, and the ledger of what held it."""
