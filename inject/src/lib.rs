//! The library that profd loads into CUDA processes.
