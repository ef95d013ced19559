"""Turns a file of requests into a file of answers, here or on Ray."""
