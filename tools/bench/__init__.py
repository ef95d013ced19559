"""Holds the benchmarks. Each module here is a command that the docs run by name.

`harness` holds what `tritspec bench` runs, and `figures` what only the scripts behind the docs need.
"""
