"""One module per input family, each converting its own objects to `RawTable` and `RawColumn`."""
