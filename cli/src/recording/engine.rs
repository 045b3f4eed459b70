//! Reaches an engine: a daemon's, or one in this process.

use std::path::{Path, PathBuf};
use std::pin::Pin;
use std::time::Duration;

use anyhow::anyhow;
use profd::api::proto::profd_client::ProfdClient;
use profd::api::proto::{RecordRequest, RecordResponse, StopRequest};
use profd::api::{Caller, DEFAULT_SOCKET, Service};
use tokio_stream::Stream;
use tonic::Status;
use tonic::transport::{Channel, Endpoint};

/// A daemon that is stopped or stuck still accepts connections, but answers no ping.
const BETWEEN_PINGS: Duration = Duration::from_secs(1);
const PING_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) type Responses = Pin<Box<dyn Stream<Item = Result<RecordResponse, Status>>>>;

pub enum Choice {
    Daemon(PathBuf),
    Embedded,
    /// The daemon if there is one.
    Either,
}

impl Choice {
    pub fn new(socket: Option<PathBuf>, embedded: bool) -> Self {
        let from_environment = std::env::var_os("PROFD_SOCKET").filter(|path| !path.is_empty());
        match socket.or(from_environment.map(PathBuf::from)) {
            _ if embedded => Self::Embedded,
            Some(socket) => Self::Daemon(socket),
            None => Self::Either,
        }
    }
}

pub(super) enum Engine {
    Daemon(ProfdClient<Channel>, PathBuf),
    Embedded(Service),
}

impl Engine {
    pub async fn reach(choice: &Choice) -> anyhow::Result<Self> {
        let default = Path::new(DEFAULT_SOCKET);
        match choice {
            Choice::Daemon(socket) => return Self::connect(socket).await,
            Choice::Either if default.exists() => match Self::connect(default).await {
                Ok(daemon) => return Ok(daemon),
                Err(_) => crate::say(format_args!(
                    "no daemon listens at {DEFAULT_SOCKET}, so the engine runs in this process"
                )),
            },
            Choice::Either | Choice::Embedded => {}
        }
        Ok(Self::Embedded(Service::start()?))
    }

    async fn connect(socket: &Path) -> anyhow::Result<Self> {
        let endpoint = Endpoint::from_shared(format!("unix:{}", socket.display()))?
            .http2_keep_alive_interval(BETWEEN_PINGS)
            .keep_alive_timeout(PING_TIMEOUT)
            .keep_alive_while_idle(true);
        let channel = endpoint
            .connect()
            .await
            .map_err(|error| no_answer(socket, &error))?;
        Ok(Self::Daemon(ProfdClient::new(channel), socket.into()))
    }

    pub async fn record(&mut self, request: RecordRequest) -> anyhow::Result<Responses> {
        let responses = match self {
            Self::Daemon(client, _) => client
                .record(request)
                .await
                .map(|r| Box::pin(r.into_inner()) as Responses),
            Self::Embedded(service) => service
                .record(Caller::embedded(), request)
                .await
                .map(|r| Box::pin(r) as Responses),
        };
        responses.map_err(|status| match (self, std::error::Error::source(&status)) {
            // A status with a cause was made here, by the transport.
            (Self::Daemon(_, socket), Some(cause)) => no_answer(socket, cause),
            _ => anyhow!("{}", status.message()),
        })
    }

    /// If this fails, the session has ended already or its stream is about to break off.
    pub async fn stop(&mut self, session: u64) {
        match self {
            Self::Daemon(client, _) => drop(client.stop(StopRequest { session }).await),
            Self::Embedded(service) => drop(service.stop(Caller::embedded(), session).await),
        }
    }

    pub fn name(&self) -> String {
        match self {
            Self::Daemon(_, socket) => format!("the daemon at {}", socket.display()),
            Self::Embedded(_) => "the engine".into(),
        }
    }
}

fn no_answer(socket: &Path, error: &dyn std::error::Error) -> anyhow::Error {
    let cause = std::iter::successors(Some(error), |error| error.source())
        .last()
        .unwrap_or(error);
    anyhow!(
        "the daemon at {} does not answer ({cause}); check that profd is running there, or use --embedded as root",
        socket.display()
    )
}
