"""The files that hold tensors, and the number formats in them."""
