"""What users run: the command line."""
