"""The requests, responses, errors and profiles that a server and its clients share."""
