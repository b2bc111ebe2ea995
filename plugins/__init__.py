"""All that knows open-unlearning."""
