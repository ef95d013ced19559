"""Drafts tokens for speculative decoding, and joins the guesses into trees."""
