"""Each method's `quantization_config`, and which of a model's matrices it has quantised.

A matrix that is taken for the wrong kind does no harm. One that is stored plain is loaded so, and
any other has tensors of other names or types, for which the checkpoint is refused.
"""
