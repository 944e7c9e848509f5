#!/bin/sh
# Prints the extra that matches this machine's NVIDIA driver, such as [cuda13], or nothing.
nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: *\(1[23]\)\..*/[cuda\1]/p'
