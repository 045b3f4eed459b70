//! A server's requests: how long they take, and where that time goes.
//!
//! A request's length is known once its capture is open. So before any stack is read, the slowest
//! are chosen to get a profile each, and the usual ones of each name share one.

mod latency;
mod times;
mod tracker;

pub use self::latency::Latency;
pub use self::times::{Activity, Hold, Profile, RequestTimes, Served, Usual};
pub(crate) use self::tracker::{MOST_PROFILES, Tracker};
