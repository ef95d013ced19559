"""Turns a call's arguments into JSON as they arrive, whichever syntax the model writes them in."""
