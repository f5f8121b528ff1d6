"""The roof classifier: features, training, validation and scoring."""
