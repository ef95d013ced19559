"""The tensor kernels as PTX, from the LLVM backend's vector layer, launched through CuPy."""
