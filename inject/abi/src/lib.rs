//! What the injection library and the engine share.
