"""Loading and launching the kernels of each device."""
