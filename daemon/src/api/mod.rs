//! The gRPC API. `profctl` reaches it over a Unix socket, or calls it in its own process.

mod caller;
mod options;
mod server;

use std::sync::Arc;

pub use caller::Caller;
pub use options::Options;
pub use server::serve;
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tonic::transport::server::UdsConnectInfo;
use tonic::{Request, Response, Status};

use self::proto::{RecordRequest, RecordResponse, StopRequest, StopResponse};
use crate::engine::Engine;
use crate::session::Plan;

/// The messages and stubs of `proto/profd.proto`.
pub mod proto {
    #![allow(clippy::allow_attributes_without_reason, reason = "generated code")]
    tonic::include_proto!("profd.v1");
}

pub const DEFAULT_SOCKET: &str = "/run/profd/profd.sock";

pub(crate) type Responses = mpsc::Sender<Result<RecordResponse, Status>>;
pub type RecordStream = ReceiverStream<Result<RecordResponse, Status>>;

/// An engine. Dropping the last clone stops it.
#[derive(Clone)]
pub struct Service {
    engine: Arc<Engine>,
}

impl Service {
    pub fn start() -> std::io::Result<Self> {
        crate::binary::allow_many_files()?;
        Ok(Self {
            engine: Arc::new(Engine::start()?),
        })
    }

    pub async fn record(
        &self,
        caller: Caller,
        request: RecordRequest,
    ) -> Result<RecordStream, Status> {
        let plan = Plan::new(request).map_err(Status::invalid_argument)?;
        let (responses, stream) = mpsc::channel(16);
        self.engine.record(plan, caller, responses).await?;
        Ok(stream.into())
    }

    pub async fn stop(&self, caller: Caller, session: u64) -> Result<(), Status> {
        self.engine.stop(session, caller).await
    }
}

/// The kernel vouches for the process at the other end of the socket.
fn peer<T>(request: &Request<T>) -> Result<Caller, Status> {
    let connection = request.extensions().get::<UdsConnectInfo>();
    let credentials = connection.and_then(|connection| connection.peer_cred);
    let credentials =
        credentials.ok_or_else(|| Status::unauthenticated("the caller is unknown"))?;
    let pid = credentials.pid().and_then(|pid| u32::try_from(pid).ok());
    Ok(Caller::new(
        credentials.uid(),
        credentials.gid(),
        pid.unwrap_or(0),
    ))
}

#[tonic::async_trait]
impl proto::profd_server::Profd for Service {
    type RecordStream = RecordStream;

    async fn record(
        &self,
        request: Request<RecordRequest>,
    ) -> Result<Response<RecordStream>, Status> {
        let stream = Service::record(self, peer(&request)?, request.into_inner()).await;
        stream.map(Response::new)
    }

    async fn stop(&self, request: Request<StopRequest>) -> Result<Response<StopResponse>, Status> {
        Service::stop(self, peer(&request)?, request.get_ref().session).await?;
        Ok(Response::new(StopResponse {}))
    }
}
