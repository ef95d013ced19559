"""Draws the reference at work. Each topic calls refimpl on the user's input, and shows what it did."""
