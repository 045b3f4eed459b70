//! Health checks and metrics. They name only the jobs that have asked for it, so anyone may ask.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio_stream::StreamExt;
use tokio_stream::wrappers::TcpListenerStream;

use crate::grpc::connections;
use crate::metrics;
use crate::service::Service;

const CONNECTIONS_EACH: usize = 16;
const LONGEST_CONNECTION: Duration = Duration::from_secs(10);
const ENGINE_LIMIT: Duration = Duration::from_secs(5);

pub(super) async fn serve(service: Arc<Service>, listener: TcpListener) {
    let peer = |one: &TcpStream| Some((one.peer_addr().ok()?.ip(), CONNECTIONS_EACH, ()));
    let mut incoming = connections::limited(TcpListenerStream::new(listener), peer);
    while let Some(Ok(connection)) = incoming.next().await {
        let service = Arc::clone(&service);
        let answer = hyper::service::service_fn(move |request: hyper::Request<_>| {
            answer(Arc::clone(&service), request.uri().path().to_owned())
        });
        let mut server = http1::Builder::new();
        server.keep_alive(false).max_buf_size(16 << 10);
        let serving = server.serve_connection(TokioIo::new(connection), answer);
        tokio::spawn(tokio::time::timeout(LONGEST_CONNECTION, serving));
    }
}

async fn answer(service: Arc<Service>, path: String) -> Result<Response<String>, Infallible> {
    let (status, text) = match path.as_str() {
        "/metrics" => (
            StatusCode::OK,
            metrics::render(service.gauges(), crate::step_times::gauges()),
        ),
        "/healthz" | "/readyz" => match service.engine.answers_within(ENGINE_LIMIT).await {
            true => (StatusCode::OK, "ok\n".into()),
            false => (
                StatusCode::SERVICE_UNAVAILABLE,
                "the engine does not answer\n".into(),
            ),
        },
        _ => (
            StatusCode::NOT_FOUND,
            "try /healthz, /readyz or /metrics\n".into(),
        ),
    };
    let mut response = Response::new(text);
    *response.status_mut() = status;
    let kind = HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8");
    response.headers_mut().insert(CONTENT_TYPE, kind);
    Ok(response)
}
