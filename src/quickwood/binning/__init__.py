"""Device-independent binning: bin thresholds, quantile cuts and exclusive feature bundling."""
