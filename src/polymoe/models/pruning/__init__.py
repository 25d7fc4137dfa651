"""Makes a model's experts fewer and narrower, within its stock class.

A unit is one of an expert's hidden features: a column of its down projection, with the rows that feed it. Shape
suffixes are L for layers, E for experts, I for units, N for tokens, K for choices, and R for one expert's tokens.
"""
