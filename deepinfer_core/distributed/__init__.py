"""An engine of several ranks. Rank 0 is the caller's process, and every other rank is a *worker*.

Each rank runs a `LocalEngine` of its own. Read the files in this order:

    Start-up              world, start, launcher, rendezvous, parallel_state, groups, rank_setup
    A request             engine, executor, messages, worker
    A step                lockstep
    A failure             monitor, interrupts
    Load balancing        eplb, placement
    Tensor parallelism    tensor_parallel, constraints; the split itself is in `layers/share.py`
    Context parallelism   context_parallel, context_attention

The all-to-all between experts is a dispatch backend: see `reference/all_to_all.py`.
"""
