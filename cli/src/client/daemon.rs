//! A connection to a daemon.

use std::path::Path;
use std::time::Duration;

use anyhow::anyhow;
use profd_api::proto::DescribeRequest;
use profd_api::proto::profd_client::ProfdClient;
use profd_api::root_cause;
use tonic::transport::{Channel, Endpoint};
use tonic::{Response, Status};

use super::{Host, TlsFiles};

/// A daemon that is stopped or stuck still accepts connections, but answers no ping.
const BETWEEN_PINGS: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(5);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Root's list of everyone's sessions can be long.
const LARGEST_RESPONSE: usize = 64 << 20;

pub struct Daemon {
    pub client: ProfdClient<Channel>,
    address: String,
    advice: &'static str,
}

impl Daemon {
    pub async fn at(socket: &Path) -> anyhow::Result<Self> {
        let endpoint = Endpoint::from_shared(format!("unix:{}", socket.display()))?;
        let advice = "check that profd is running there, or use --embedded as root";
        Self::connect(endpoint, socket.display().to_string(), advice).await
    }

    pub async fn on(host: &Host, tls_files: &TlsFiles) -> anyhow::Result<Self> {
        let advice = "check that profd runs there with --listen, and that each side's certificate comes from the other's CA and is valid by the other's clock";
        Self::connect(host.endpoint(tls_files)?, host.to_string(), advice).await
    }

    async fn connect(
        endpoint: Endpoint,
        address: String,
        advice: &'static str,
    ) -> anyhow::Result<Self> {
        let endpoint = endpoint
            .http2_keep_alive_interval(BETWEEN_PINGS)
            .keep_alive_timeout(PING_TIMEOUT)
            .keep_alive_while_idle(true);
        let channel = match tokio::time::timeout(CONNECT_TIMEOUT, endpoint.connect()).await {
            Ok(connected) => connected.map_err(|error| root_cause(&error)),
            Err(_) => Err(format!("nothing came for {CONNECT_TIMEOUT:?}")),
        };
        let channel = channel.map_err(|cause| no_answer(&address, &cause, advice))?;
        Ok(Self {
            client: ProfdClient::new(channel).max_decoding_message_size(LARGEST_RESPONSE),
            address,
            advice,
        })
    }

    pub fn name(&self) -> String {
        format!("the daemon at {}", self.address)
    }

    /// An older daemon would ignore the fields that it does not know, and record something else.
    pub async fn check_revision(&mut self, needed: u32) -> anyhow::Result<()> {
        if needed > 0 {
            let described = self.client.describe(DescribeRequest {}).await;
            anyhow::ensure!(
                self.answer(described)?.revision >= needed,
                "{} is too old for this command or one of its options; upgrade and restart it, or use --embedded as root",
                self.name()
            );
        }
        Ok(())
    }

    pub fn answer<T>(&self, result: Result<Response<T>, Status>) -> anyhow::Result<T> {
        result
            .map(Response::into_inner)
            .map_err(|status| self.explain(&status))
    }

    pub fn explain(&self, status: &Status) -> anyhow::Error {
        match std::error::Error::source(status) {
            // A status with a cause was made here, by the transport.
            Some(cause) => no_answer(&self.address, &root_cause(cause), self.advice),
            None => anyhow!("{}", status.message()),
        }
    }
}

fn no_answer(address: &str, cause: &str, advice: &str) -> anyhow::Error {
    anyhow!("the daemon at {address} does not answer ({cause}); {advice}")
}
