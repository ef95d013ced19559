"""Files that come from outside: models, tokenizers, chat templates and text."""
