"""What the rules in spec/ mean, in NumPy. No I/O, no threads and no fast paths.

A newcomer can follow the reading order in docs/course.md.
"""
