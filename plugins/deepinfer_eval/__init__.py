"""Evaluations with lm-eval, in process. `deepinfer_eval.model` has the model for its API."""
