"""The Flax NNX layers from which every family's decoder is built.

Shapes: B sequences, T tokens, D width, H query heads, G key-value heads, E head dimension, Q tokens
whose logits are read, V vocabulary.
"""
