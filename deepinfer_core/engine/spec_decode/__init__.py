"""Speculative decoding, in the order in which to read it.

`drafted_model.py`  The drafter shares the model's KV cache, and sees each of its steps
`speculator.py`     One step: propose drafts, add them to the batch, verify them, settle the outcome
`proposal.py`       What the host keeps of a step's drafts meanwhile

Drafts sit in a row's history after its newest token, and the step runs them like any tokens. The
model then draws after each, over the draft that followed. Where all agreed so far, nothing has
changed; the first draw that differs is the right token; and what comes after it lies past the
sequence's end. So to refuse drafts is only to shorten the row.
"""
