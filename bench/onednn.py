"""oneDNN's fp32 product, as a peer: `./run bench --gemm 1024x1536x576 --peer bench/onednn.py`."""

import ctypes
import os
import sys
from pathlib import Path

import numpy as np
from peer import Job, Loaded, serve
from safetensors.numpy import load_file

LIBRARY = Path(sys.prefix, "lib/libdnnl.so.3").resolve()


def load(job: Job) -> Loaded:
    if job["work"] != "gemm" or job["preset"] != "fp32" or job["device"] != "cpu":
        return "only fp32 products on the CPU"
    os.environ["OMP_NUM_THREADS"] = str(job["threads"])
    sgemm = ctypes.CDLL(str(LIBRARY)).dnnl_sgemm
    values, (m, n, k) = load_file(Path(job["values"], "values.safetensors")), job["sizes"]
    y = np.zeros((m, n), np.float32)
    x_at, w_at, y_at = (ctypes.c_void_p(a.ctypes.data) for a in (values["x"], values["w"], y))
    size, number = ctypes.c_int64, ctypes.c_float
    words = [ord("N"), ord("T"), size(m), size(n), size(k), number(1), x_at, size(k), w_at, size(k)]

    def step() -> object:
        sgemm(*words, number(0), y_at, size(n))
        return values  # They must outlive the pointers.

    return step, lambda: (step(), {"y": y})[1]


if __name__ == "__main__":
    serve({"oneDNN": LIBRARY.name.removeprefix("libdnnl.so.")}, load)
