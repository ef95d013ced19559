"""Builds, keeps and saves n-gram caches."""
