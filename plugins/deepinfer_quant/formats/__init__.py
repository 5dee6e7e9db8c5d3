"""How the makers' libraries store a quantised matrix."""
