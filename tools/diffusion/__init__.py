"""Fill masks with RoBERTa, LLaDA or Dream. Every decision is the reference's."""
