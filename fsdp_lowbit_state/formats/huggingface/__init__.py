"""What transformers and peft expect of a model's folder. Neither library is imported here."""
