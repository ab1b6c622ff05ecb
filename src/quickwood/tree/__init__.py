"""Tree data structures: the saved ensemble, the buffer that training fills, and tree topology."""
