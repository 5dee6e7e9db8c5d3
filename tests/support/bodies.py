"""Request bodies that between them use every field."""

SAMPLING = {
    "max_tokens": 2,
    "min_tokens": 1,
    "temperature": 0.7,
    "top_p": 0.9,
    "top_k": 5,
    "min_p": 0.01,
    "seed": 1,
    "n": 1,
    "stop": ["zz"],
    "stop_token_ids": [9],
    "ignore_eos": True,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.1,
    "repetition_penalty": 1.1,
    "logit_bias": {"5": 1.0},
}
FUNCTION = {"name": "add", "description": "Adds", "parameters": {"type": "object"}}
CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"n": 2}'}}

COMPLETION = {"prompt": "Hi", "logprobs": 1, "prompt_logprobs": 1, **SAMPLING}
ECHO = {"prompt": [[5, 6]], "echo": True, "logprobs": 1, "max_tokens": 0, "return_token_ids": True}
CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": None, "reasoning": "hm", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "4"},
    ],
    "tools": [{"type": "function", "function": FUNCTION}],
    "tool_choice": "none",
    "parallel_tool_calls": True,
    "chat_template_kwargs": {"thinking": False},
    "response_format": {"type": "text"},
    "max_completion_tokens": 2,
    "logprobs": True,
    "top_logprobs": 1,
    "user": "me",
}
