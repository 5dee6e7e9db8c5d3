"""Float32 kernels in C for x86 CPUs."""
