#!/bin/sh
# A RUSTC_WRAPPER that compiles test programs without optimisation. Each holds a second copy of its
# crate, and Cargo's profiles cannot tell it from the one that ships.
case " $* " in
    *" --test "*) exec "$@" -C opt-level=0 ;;
    *) exec "$@" ;;
esac
