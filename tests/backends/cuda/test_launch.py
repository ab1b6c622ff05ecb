"""The packing of kernel arguments for the CUDA driver."""

import ctypes
from types import SimpleNamespace

from quickwood.backends.cuda.gpu import _KernelLaunch


def test_launch_passes_the_address_of_each_parameter():
    matrix = SimpleNamespace(
        data=SimpleNamespace(ptr=4096), itemsize=4, shape=(2, 3), strides=(4, 8)
    )
    parameter_types = [ctypes.c_int64, ctypes.c_double, *[ctypes.c_int64] * 8, ctypes.c_double]
    calls = []

    def read_parameters(function, parameters, extra):
        addresses = (ctypes.c_void_p * len(parameter_types)).from_address(parameters)
        pairs = zip(parameter_types, addresses, strict=True)
        calls.append([kind.from_address(address).value for kind, address in pairs])

    launch = _KernelLaunch(read_parameters, (1,), (-1, 0.5, (matrix, True), 2.5))
    launch()
    launch(7, 3)
    constants = [4096, 4096, 0, 2, 3, 1, 2, 1, 2.5]
    assert calls == [[-1, 0.5, *constants], [7, 3.0, *constants]]
