"""What one recorded run shows."""
