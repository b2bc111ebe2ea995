"""Unlearning: objectives, geometries and the trainer that puts them in order."""
