"""Attribute a model's matches to the pixels and regions of the query images."""
