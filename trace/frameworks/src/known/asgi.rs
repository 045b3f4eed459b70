//! FastAPI, Starlette and other ASGI applications, with the servers and event loops that run them.

use crate::framework::{Framework, Meaning::*};
use crate::serving::{Objects, Role::Request, Server, ServerFunction, function};

#[rustfmt::skip]
pub static FRAMEWORK: Framework = Framework {
    packages: "fastapi starlette uvicorn hypercorn granian daphne asgiref anyio uvloop httptools",
    files: &[(RunsEventLoop, &["uvloop/loop.*"])],
    python: &[(AwaitsWork, &[POOL], &["WorkerThread.run"])],
    servers: &[
        // Older releases of FastAPI inherit this method.
        running(&[function("fastapi.routing", "APIRoute.handle", Request(Some(endpoint)))]),
        running(&[function("starlette.routing", "Route.handle", Request(Some(endpoint)))]),
        running(&[function("uvicorn.protocols.http.httptools_impl", "RequestResponseCycle.run_asgi", Request(None))]),
        running(&[function("uvicorn.protocols.http.h11_impl", "RequestResponseCycle.run_asgi", Request(None))]),
    ],
    ..Framework::EMPTY
};

/// The file of the threads that run the endpoints that are plain functions.
pub const POOL: &str = "anyio/_backends/_asyncio.py";
/// A coroutine of this name waits while one of those threads works.
pub const HAND_OFF: &str = "run_sync_in_worker_thread";
/// Inside that, one of this name waits for a thread to be free.
pub const POOL_QUEUE: &str = "acquire_on_behalf_of";
/// The class of the object that the first and that thread's outermost frames then both have in a variable.
pub const HANDED_OVER: &str = "_contextvars.Context";

/// Many libraries import FastAPI, but a server loads these modules only as it starts.
const fn running(functions: &'static [ServerFunction]) -> Server {
    Server {
        when: &[
            "uvicorn.lifespan.on",
            "uvicorn.lifespan.off",
            "hypercorn.asyncio.run",
            "granian.asgi",
            "daphne.server",
        ],
        helps_trainers: false,
        functions,
    }
}

/// Such as `/items/{id} (read_item)`. It is the route's pattern, and has nothing of the client's.
fn endpoint(objects: &dyn Objects, route: u64) -> Option<String> {
    let text = |name| objects.text(objects.attribute(route, name)?);
    Some(format!("{} ({})", text("path")?, text("name")?))
}
