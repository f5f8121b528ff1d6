"""Vector and table readers and writers, atomic writes, overwrite protection and HTTP."""
