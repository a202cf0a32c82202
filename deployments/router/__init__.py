"""Runs in a router: it admits requests, and sends their work to replicas."""
