"""One worker process of `compile_kernels`."""

import sys

from quickwood.precompile.native_functions import list_native_functions
from quickwood.precompile.workloads import WORKLOADS

match sys.argv[1:]:
    case ["native_functions", shard, shard_count]:
        for function in list_native_functions()[int(shard) :: int(shard_count)]:
            _ = function.address
    case [name]:
        WORKLOADS[name]()
