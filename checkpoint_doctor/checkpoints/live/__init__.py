"""What saving and resuming both need to know about live objects, ranks and random generators."""
