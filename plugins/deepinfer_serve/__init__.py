"""The engine as a service: an OpenAI server, and a router before many of them."""
