"""An example plugin: the OLMo 2 family."""
