"""What a model keeps for its sequences: pages of keys and values, and versions of recurrent state."""
