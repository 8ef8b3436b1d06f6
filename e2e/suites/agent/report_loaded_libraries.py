"""Runs in a pod. It loads the libraries that are named, and prints which of NVIDIA's files were mapped."""

import ctypes
import json
import sys
from pathlib import Path

libraries = {name: ctypes.CDLL(name) for name in sys.argv[1:]}
version = ctypes.c_int()
libraries["libcuda.so.1"].cuDriverGetVersion(ctypes.byref(version))
mapped = {line.split("/")[-1] for line in Path("/proc/self/maps").read_text().splitlines()}
files = sorted(name for name in mapped if name.startswith(("libcuda", "libnv")))
print(json.dumps({"cuda": version.value, "files": files}))
