//! GPU kernels, their compiler and the drivers.
