"""Reading and writing the checkpoints of Transformers models, dense or quantised."""
