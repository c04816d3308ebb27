"""An index into live objects, and saving."""
