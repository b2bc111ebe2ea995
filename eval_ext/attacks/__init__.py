"""Attacks on the weights: does a little training, or rounding, bring the forgotten rows back?"""
