"""Explanations of predictions: SHAP values attributed to input columns, and reason codes."""
