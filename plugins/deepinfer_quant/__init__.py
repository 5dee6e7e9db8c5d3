"""Quantised checkpoints, for every family that is made of layers.

`methods` reads a `quantization_config`, and says which format each matrix has. `formats` reads
those matrices, and brings them all into the one packed form that `Weight` describes.
"""
