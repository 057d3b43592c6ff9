"""Robust surrogate networks: their training, and certified bounds on their logits."""
