"""What limits the tokens that an output may draw, in the order in which to read it.

`constraints.py`      What the engine calls: it has constraints compiled, and builds the masks
`compile_queue.py`    The requests whose constraints are being compiled
`guide.py`            One output's way through its constraint
`thinking_budget.py`  The end of one output's reasoning
"""
