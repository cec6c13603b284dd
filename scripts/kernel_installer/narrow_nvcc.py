"""`narrow_nvcc.py NVCC 80,90 ARGUMENT...` runs nvcc for those architectures alone.

causal-conv1d's setup.py names up to nine, and has no variable for them.
"""

import os
import sys

if __name__ == "__main__":
    nvcc, architectures, *arguments = sys.argv[1:]
    kept = [word for word in arguments if not word.startswith(("-gencode", "arch=compute_"))]
    targets = [
        f"-gencode=arch=compute_{number},code=sm_{number}" for number in architectures.split(",")
    ]
    os.execv(nvcc, [nvcc, *kept, *targets])
