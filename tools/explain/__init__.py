"""Pictures of the reference at work. Each topic calls refimpl on the user's input, and draws what it did."""
