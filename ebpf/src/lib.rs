//! profd's kernel programs and their loader.
