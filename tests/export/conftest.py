"""An ONNX Runtime client that knows only what `docs/onnx.md` says about the inputs."""

import json
import unicodedata

import numpy as np
import onnx
import pandas as pd
import pytest

MISSING_INTEGER = np.iinfo(np.int64).min


def pad_rows(rows, fill, dtype):
    width = max(map(len, rows), default=0)
    padded_rows = [[*row, *[fill] * (width - len(row))] for row in rows]
    return np.array(padded_rows, dtype).reshape(len(rows), width)


def convert_column(column, kind, dtype):
    """Return the input tensor of a pandas series."""
    if kind == "time":
        return pd.to_datetime(column, utc=True).dt.as_unit("us").array.asi8
    if kind == "code_points":
        texts = [unicodedata.normalize("NFKC", text) for text in column.fillna("")]
        return pad_rows([list(map(ord, text)) for text in texts], 0, dtype)
    if kind == "embedding":
        return np.array(column.tolist(), dtype)
    fill = {"O": "", "f": np.nan, "i": MISSING_INTEGER, "u": 0}[dtype.kind]
    if kind == "tags":
        return pad_rows([[] if tags is None else tags for tags in column], fill, dtype)
    return np.array([fill if pd.isna(value) else value for value in column], dtype)


class OnnxClient:
    """Runs a graph with `inputs="columns"` on data frames."""

    def __init__(self, onnx_model):
        onnxruntime = pytest.importorskip("onnxruntime")
        onnx.checker.check_model(onnx_model, full_check=True)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(onnx_model.SerializeToString(), options)
        self.inputs = json.loads(self.session.get_modelmeta().custom_metadata_map["inputs"])
        self._types = {item.name: item.type.tensor_type for item in onnx_model.graph.input}

    def build_feeds(self, rows):
        feeds = {}
        for name, description in self.inputs.items():
            tensor_type, kind = self._types[name], description["kind"]
            dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
            feeds[name] = convert_column(rows[description["column"]], kind, dtype)
            if kind == "embedding":
                feeds[name] = feeds[name].reshape(len(rows), tensor_type.shape.dim[1].dim_value)
        return feeds

    def run(self, rows):
        """Return the outputs by name."""
        names = [output.name for output in self.session.get_outputs()]
        return dict(zip(names, self.session.run(names, self.build_feeds(rows)), strict=True))


@pytest.fixture(scope="session")
def create_client():
    return OnnxClient
