//! Sees work being asked for, where that happens long before its launch.
//!
//! A kernel of the backward pass is asked for by the forward code that makes its autograd node. A
//! kernel of a graph is asked for by the code that runs while the graph is being captured.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

use cudarc::cupti::sys::{
    CUpti_ApiCallbackSite, CUpti_CallbackData, CUpti_CallbackIdResource, CUpti_GraphData,
    CUpti_ResourceData,
};

use crate::cupti::{Cupti, DRIVER_DOMAIN, RESOURCE_DOMAIN, Subscriber};
use crate::parameters::parameter;
use crate::redirect::{Redirection, redirect};
use crate::shared::Shared;
use crate::stack::autograd::{self, Autograd};
use crate::stack::{Keeper, graph_nodes, loads};
use crate::{graph_capture, host, nccl};

use CUpti_CallbackIdResource::*;

/// `CU_GRAPH_NODE_TYPE_KERNEL`
const KERNEL_NODE: u32 = 0;
const NODE_CREATED: u32 = CUPTI_CBID_RESOURCE_GRAPHNODE_CREATED as u32;
const NODE_CLONED: u32 = CUPTI_CBID_RESOURCE_GRAPHNODE_CLONED as u32;
const GRAPH_DESTROYED: u32 = CUPTI_CBID_RESOURCE_GRAPH_DESTROY_STARTING as u32;
const NODE_DESTROYED: u32 = CUPTI_CBID_RESOURCE_GRAPHNODE_DESTROY_STARTING as u32;
const EXECUTABLE_DESTROYED: u32 = CUPTI_CBID_RESOURCE_GRAPHEXEC_DESTROY_STARTING as u32;
const RESOURCE_CALLBACKS: [u32; 5] = [
    NODE_CREATED,
    NODE_CLONED,
    GRAPH_DESTROYED,
    NODE_DESTROYED,
    EXECUTABLE_DESTROYED,
];
/// `cuGraphExecUpdate`, and its second version.
const UPDATE_CALLS: [u32; 2] = [561, 696];
/// The variants of `cuStreamBeginCapture`, and those of `cuStreamEndCapture`.
const BEGIN_CALLS: [u32; 6] = [495, 496, 539, 540, 720, 721];
const END_CALLS: [u32; 2] = [497, 498];

/// Origins are followed while this exists, which is for as long as a subscription does.
pub struct Origins {
    shared: &'static Shared,
    /// How many libraries the job had loaded when we last looked for libtorch.
    loads_seen: Option<u64>,
}

impl Origins {
    /// Needs no other callback to be on.
    pub fn follow(shared: &'static Shared, cupti: &Cupti, subscriber: Subscriber) -> Self {
        shared.keeper.set(Some(Arc::new(Keeper::new())));
        let resources = RESOURCE_CALLBACKS.map(|id| (RESOURCE_DOMAIN, id));
        let calls = [&UPDATE_CALLS[..], &BEGIN_CALLS, &END_CALLS].concat();
        let calls = calls.into_iter().map(|id| (DRIVER_DOMAIN, id));
        for (domain, id) in resources.into_iter().chain(calls) {
            cupti.enable_callback(subscriber, domain, id);
        }
        let mut origins = Self {
            shared,
            loads_seen: None,
        };
        origins.look_for_autograd();
        origins
    }

    /// Call this now and then, as a job may start CUDA before it imports PyTorch.
    pub fn look_for_autograd(&mut self) {
        if Autograd::found().is_some() || self.loads_seen.replace(loads()) == self.loads_seen {
            return;
        }
        if let Some(autograd) = Autograd::find() {
            let redirection = Redirection {
                name: autograd::NEXT_NUMBER,
                from: autograd.next_number as usize,
                to: number_node as *const () as usize,
            };
            // SAFETY: the hook has the same signature, and `find` keeps libtorch loaded.
            unsafe { redirect(&[redirection]) };
        }
    }
}

impl Drop for Origins {
    fn drop(&mut self) {
        self.shared.keeper.set(None);
    }
}

/// Stands in for the function from which the constructor of each autograd node takes its number.
///
/// The next launch could not tell us the line: a view makes a node and launches nothing, and an
/// operator that needs no gradient launches and makes no node.
extern "C" fn number_node() -> u64 {
    // Calls are redirected only after it has been found.
    let Some(autograd) = Autograd::found() else {
        return 0;
    };
    // SAFETY: this is the call that the job meant to make.
    let sequence = unsafe { (autograd.next_number)() };
    if let Some(shared) = Shared::get().filter(|shared| shared.keeper.is_set()) {
        host::catch_panics(|| {
            let window = shared.window.get();
            if let Some(window) = window.filter(|window| window.has_calls.load(Acquire)) {
                (window.stacks).note_forward(&window.writer, autograd.key(sequence));
            }
            if graph_capture::is_any_open()
                && let Some(keeper) = shared.keeper.get()
            {
                keeper.note_forward(autograd.key(sequence));
            }
        });
    }
    sequence
}

/// # Safety
/// These are the arguments of the CUPTI callback that is running.
#[inline]
pub unsafe fn on_callback(domain: u32, id: u32, data: *const c_void) {
    // SAFETY: the domain says which struct the data is.
    unsafe {
        match domain {
            RESOURCE_DOMAIN => _ = host::catch_panics(|| on_resource(id, &*data.cast())),
            DRIVER_DOMAIN if UPDATE_CALLS.contains(&id) => {
                host::catch_panics(|| on_update(&*data.cast()));
            }
            DRIVER_DOMAIN if BEGIN_CALLS.contains(&id) => {
                _ = host::catch_panics(|| on_begin(&*data.cast()))
            }
            _ => {}
        }
    }
}

/// # Safety
/// CUPTI has passed this data with this id.
#[cold]
unsafe fn on_resource(id: u32, resource: &CUpti_ResourceData) {
    let graph = resource.resourceDescriptor.cast::<CUpti_GraphData>();
    let (Some(shared), Some(cupti)) = (Shared::get(), Cupti::found()) else {
        return;
    };
    if !RESOURCE_CALLBACKS.contains(&id) || graph.is_null() {
        return;
    }
    // SAFETY: the callbacks of graphs have this descriptor, whose handles are null or alive. Its
    // fields are read one by one, as the type of node may be one that no Rust enum lists.
    let (node_id, original_id, graph_id, executable_id) = unsafe {
        (
            || cupti.node_id((*graph).node.cast()),
            || cupti.node_id((*graph).originalNode.cast()),
            || cupti.graph_id((*graph).graph.cast()),
            || cupti.executable_id((*graph).graphExec.cast()),
        )
    };
    let destroyed = match id {
        NODE_CREATED => {
            if let Some((keeper, node)) = shared.keeper.get().zip(node_id()) {
                graph_nodes::created(node, keeper.capture());
                // SAFETY: the type is a C enum in the descriptor.
                if unsafe { (&raw const (*graph).nodeType).cast::<u32>().read() } == KERNEL_NODE {
                    nccl::capturing(node);
                }
            }
            None
        }
        NODE_CLONED => {
            if let Some((node, original)) = node_id().zip(original_id()) {
                graph_nodes::cloned(node, original);
            }
            None
        }
        NODE_DESTROYED => node_id().map(|node| node..=node),
        GRAPH_DESTROYED => graph_id().map(graph_nodes::of_graph),
        _ => executable_id().map(graph_nodes::of_graph),
    };
    if let Some(nodes) = destroyed {
        let window = shared.window.get();
        graph_nodes::destroyed(nodes, window.as_ref().map(|window| &window.writer));
    }
}

#[cold]
fn on_begin(data: &CUpti_CallbackData) {
    if data.callbackSite == CUpti_ApiCallbackSite::CUPTI_API_ENTER
        && let Some(keeper) = Shared::get().and_then(|shared| shared.keeper.get())
    {
        keeper.note_beginning();
    }
}

/// An update gives an executable graph the work of another capture, and keeps the ids of its nodes.
///
/// # Safety
/// CUPTI has passed this data for one of `UPDATE_CALLS`.
#[cold]
unsafe fn on_update(data: &CUpti_CallbackData) {
    let (Some(shared), Some(cupti)) = (Shared::get(), Cupti::found()) else {
        return;
    };
    // SAFETY: at the exit this is null or points to a `CUresult`.
    let result = || unsafe { data.functionReturnValue.cast::<u32>().as_ref() };
    if data.callbackSite == CUpti_ApiCallbackSite::CUPTI_API_ENTER || result() != Some(&0) {
        return;
    }
    // SAFETY: the first parameter is the executable graph, which the call has just accepted.
    let graph = unsafe { parameter(data, 0).and_then(|handle| cupti.executable_id(handle as _)) };
    // Older releases cannot say which graph it is.
    let nodes = graph.map_or(0..=u64::MAX, graph_nodes::of_graph);
    let window = shared.window.get();
    graph_nodes::updated(nodes, window.as_ref().map(|window| &window.writer));
}
