"""The roof sample: its frame, design, ratings, consensus, weights and estimators."""
