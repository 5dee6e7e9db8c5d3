"""Each method's `quantization_config`, and which of a model's matrices it has quantised.

A matrix that is taken for the wrong kind does no harm: its tensors then have other names or types,
and the checkpoint is refused.
"""
