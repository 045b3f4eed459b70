//! The gRPC messages and stubs through which `profctl` talks to `profd`, and the command-line
//! [`Options`] that make a request. It knows nothing of the engine that serves them.
//!
//! ```
//! use clap::Parser;
//! use profd_api::proto::RecordRequest;
//!
//! #[derive(Parser)]
//! struct Words {
//!     #[command(flatten)]
//!     options: profd_api::Options,
//! }
//!
//! let words = Words::parse_from(["record", "--duration", "2s"]);
//! let request = words.options.request(RecordRequest { pids: vec![42], ..Default::default() });
//! assert_eq!(request.duration_ns, 2_000_000_000);
//! ```

mod options;

use std::path::Path;

use anyhow::Context;
pub use options::{Options, positive_time};

/// The messages and stubs of `proto/profd.proto`.
pub mod proto {
    #![allow(
        clippy::allow_attributes_without_reason,
        clippy::large_enum_variant,
        reason = "generated code"
    )]
    tonic::include_proto!("profd.v1");
}

/// This release's `Description.revision`.
pub const REVISION: u32 = 1;

impl proto::RecordRequest {
    /// Whether only what triggers catch is kept.
    pub fn is_armed(&self) -> bool {
        !self.triggers.is_empty() || self.metrics
    }

    /// The oldest revision that knows all of its fields.
    pub fn revision(&self) -> u32 {
        u32::from(
            self.is_armed() || self.live || self.dump.is_some() || !self.request_on.is_empty(),
        )
    }
}

pub const DEFAULT_SOCKET: &str = "/run/profd/profd.sock";
pub const DEFAULT_PORT: u16 = 7463;

/// Reads a certificate or a key. For the error message, `key` is the option that names the file.
pub fn read_pem(key: &str, path: &Path) -> anyhow::Result<Vec<u8>> {
    let text = std::fs::read_to_string(path);
    let text = text.with_context(|| format!("cannot read `{key}`, {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// The last of an error's causes. The transport's own errors, which wrap it, tell a user nothing.
pub fn root_cause(error: &dyn std::error::Error) -> String {
    let mut cause = error;
    while let Some(source) = cause.source() {
        cause = source;
    }
    cause.to_string()
}
