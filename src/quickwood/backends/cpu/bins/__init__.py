"""The CPU's bin matrices: one byte per value, by column for routing and by row for histograms."""
