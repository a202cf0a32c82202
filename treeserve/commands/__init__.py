"""A file for each command. Heavy imports wait until one runs, so that `--help` is quick."""
