"""What happens to the weights after start-up, in a loop with a trainer.

`manager.py`  Updates and sleep, and whether the weights are fit to generate with
`updater.py`  Writes each layer as soon as its new tensors have come
`sleep.py`    Moves tensors' memory to the host, and back
"""
