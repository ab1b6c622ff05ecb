"""Export of models to ONNX. Requires the `onnx` extra."""

from quickwood.core.extras import require_extra

with require_extra("onnx"):
    from quickwood.export.converters import export_booster, export_table_model

__all__ = ["export_booster", "export_table_model"]
