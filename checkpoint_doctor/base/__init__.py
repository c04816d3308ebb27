"""Plain data, errors and text, which every part uses."""
