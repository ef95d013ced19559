"""Holds what `tritspec bench` runs: its workloads, its peers, its timing and its charts."""
