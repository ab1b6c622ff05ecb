"""The histogram stage: per-bin sums of quantized gradients, hessians and row counts."""
