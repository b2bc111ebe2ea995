"""Forgetting a subject that a model learnt in pretraining, from its name."""
