"""Batch jobs: a file of requests to a file of answers, here or on Ray."""
