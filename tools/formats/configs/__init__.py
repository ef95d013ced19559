"""The parts of a `DecoderConfig` that many families read alike, from config.json or from GGUF's keys."""
