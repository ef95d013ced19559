"""The conformance kit: what every kernel must do, and the inputs that find out whether it does."""
