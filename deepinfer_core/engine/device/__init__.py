"""The parts of the model runner, in the order in which a step uses them.

`kv_cache.py`, `states.py`  What the device keeps of each sequence from one step to the next
`inputs.py`, `media.py`     From the scheduler's output to the model's `Batch`
`graphs.py`                 Replays the work of a shape that has come up before
`sampling.py`               From the model's outputs to tokens, by `sampling_table.py`
`logprobs.py`               Tokens and log-probabilities come to the host; prompts are scored
`coordinator.py`            The points at which several ranks keep in step
"""
