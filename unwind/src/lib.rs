//! Native and CPython stack walking as pure functions.
