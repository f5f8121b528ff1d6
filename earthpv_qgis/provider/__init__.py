"""Processing algorithms: parameters in, one workflow call, outputs styled."""
