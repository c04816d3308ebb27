"""The probe inside a user's own command."""
