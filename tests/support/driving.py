def stream_to_the_end(llm, prompt, params):
    """Step the engine through one request. Return its output and the deltas that spell its text."""
    llm.engine.submit(prompt, params, stream=True)
    updates = []
    while llm.engine.busy:
        updates += llm.engine.step()
    [output] = updates[-1].result.outputs
    deltas = [update.delta for update in updates[:-1]]
    assert "".join(delta.text for delta in deltas) == output.text
    return output, deltas
