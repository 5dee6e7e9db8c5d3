"""One definition for each family of models, and the loading of their checkpoints."""
