//! NVTX's injection interface, as `nvtxTypes.h` defines it, and the functions that we put into it.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::strings::{self, Domain, Text};
use super::{end, pop, push, push_unnamed, start};
use crate::host;
use crate::nccl::{self, Payload, SchemaEntry};

pub type GetExportTable = unsafe extern "C" fn(u32) -> *const Callbacks;
type FunctionTable = *const *mut *const c_void;

const CALLBACKS_TABLE: u32 = 1;
const CORE: u32 = 1;
const CORE2: u32 = 5;
const PAYLOAD_EXTENSION: u16 = 2;
/// The values of `NVTX_EXT_PAYLOAD_COMPATID` for which the structs below are right.
const KNOWN_LAYOUTS: [u16; 2] = [0x103, 0x104];
/// The kind of an event's payload that is an array of `PayloadData`.
const EXTENDED_PAYLOAD: u32 = 0xdfbd_0009;

/// `NvtxExportTableCallbacks`
#[repr(C)]
pub struct Callbacks {
    size: usize,
    get_functions: Option<unsafe extern "C" fn(u32, *mut FunctionTable, *mut c_uint) -> c_int>,
}

/// `nvtxEventAttributes_t`
#[repr(C)]
struct Attributes {
    version: u16,
    size: u16,
    category_and_colour: [u32; 3],
    payload_type: u32,
    payload_count: u32,
    payload: *const PayloadData,
    message_type: i32,
    message: *const c_void,
}

/// `nvtxExtModuleInfo_t`
#[repr(C)]
pub struct Extension {
    version: u16,
    size: u16,
    module: u16,
    compatibility: u16,
    segment_count: usize,
    segments: *const Segment,
}

/// `nvtxExtModuleSegment_t`
#[repr(C)]
struct Segment {
    id: usize,
    slot_count: usize,
    slots: *mut *const c_void,
}

/// `nvtxPayloadData_t`
#[repr(C)]
struct PayloadData {
    schema: u64,
    size: usize,
    bytes: *const u8,
}

/// `nvtxPayloadSchemaAttr_t`
#[repr(C)]
struct Schema {
    given_fields: u64,
    name_kind_and_flags: [u64; 3],
    entries: *const Entry,
    entry_count: usize,
    size_and_alignment: [usize; 2],
    id: u64,
}

/// `nvtxPayloadSchemaEntry_t`
#[repr(C)]
struct Entry {
    flags: u64,
    kind: u64,
    name: Narrow,
    description_and_detail: [u64; 2],
    offset: u64,
    semantics_and_reserve: [u64; 2],
}

/// The first of `count` payloads, as NCCL gives no more than one.
///
/// # Safety
/// The arguments are those of an NVTX call that lasts for `'a`.
unsafe fn first_payload<'a>(payloads: *const PayloadData, count: usize) -> Option<Payload<'a>> {
    if count == 0 {
        return None;
    }
    // SAFETY: there is a payload, so the pointer is valid.
    let first = unsafe { payloads.as_ref() }?;
    // A size of -1 leaves it to the schema.
    let is_whole = !first.bytes.is_null() && isize::try_from(first.size).is_ok();
    is_whole.then(|| Payload {
        schema: first.schema,
        // SAFETY: the payload has this size.
        bytes: unsafe { std::slice::from_raw_parts(first.bytes, first.size) },
    })
}

/// The forms in which NVTX's callers give a text. Each is null or valid, as NVTX requires of them.
trait Message: Copy {
    fn text<'a>(self) -> Cow<'a, [u8]>;
}

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Narrow(*const c_char);

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Wide(*const u32);

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Described(*const Attributes);

impl Message for Narrow {
    fn text<'a>(self) -> Cow<'a, [u8]> {
        // SAFETY: it is a C string for the length of the call.
        let text = (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) });
        text.unwrap_or_default().to_bytes().into()
    }
}

impl Message for Wide {
    fn text<'a>(self) -> Cow<'a, [u8]> {
        // SAFETY: it is a string of `wchar_t` that ends in 0.
        let units =
            (0..).map_while(|index| (!self.0.is_null()).then(|| unsafe { *self.0.add(index) }));
        let characters = units
            .take_while(|&unit| unit != 0)
            .map(|unit| char::from_u32(unit).unwrap_or(char::REPLACEMENT_CHARACTER));
        String::from_iter(characters).into_bytes().into()
    }
}

impl Described {
    fn attributes<'a>(self) -> Option<&'a Attributes> {
        // SAFETY: every version starts with its size, and the rest is read only if that covers it.
        unsafe {
            let is_whole =
                !self.0.is_null() && usize::from((*self.0).size) >= size_of::<Attributes>();
            is_whole.then(|| &*self.0)
        }
    }

    fn payload<'a>(self) -> Option<Payload<'a>> {
        let attributes = (self.attributes()).filter(|it| it.payload_type == EXTENDED_PAYLOAD)?;
        // SAFETY: for this kind of payload, these fields are an array and its length.
        unsafe { first_payload(attributes.payload, attributes.payload_count as usize) }
    }
}

impl Message for Described {
    fn text<'a>(self) -> Cow<'a, [u8]> {
        match self.attributes().map(|it| (it.message_type, it.message)) {
            Some((1, message)) => Narrow(message.cast()).text(),
            Some((2, message)) => Wide(message.cast()).text(),
            // SAFETY: a registered string's handle is one that `register_string` gave.
            Some((3, message)) => unsafe { message.cast::<Text>().as_ref() }
                .map_or_else(Cow::default, |text| Cow::Borrowed(&*text.bytes)),
            _ => Cow::default(),
        }
    }
}

extern "C" fn mark<M: Message>(message: M) {
    mark_in(None, message);
}

extern "C" fn mark_in<M: Message>(domain: Domain, message: M) {
    start(domain, || message.text(), true);
}

extern "C" fn start_range<M: Message>(message: M) -> u64 {
    start_range_in(None, message)
}

extern "C" fn start_range_in<M: Message>(domain: Domain, message: M) -> u64 {
    start(domain, || message.text(), false)
}

extern "C" fn end_range(id: u64) {
    end(id);
}

extern "C" fn end_range_in(_: Domain, id: u64) {
    end(id);
}

extern "C" fn push_range<M: Message>(message: M) -> c_int {
    push(None, || message.text())
}

extern "C" fn push_range_in(domain: Domain, event: Described) -> c_int {
    if let Some(schemas) = nccl_schemas(domain) {
        host::catch_panics(|| nccl::enter(&event.text(), schemas.read(event.payload())));
    }
    push(domain, || event.text())
}

extern "C" fn push_range_with_payloads(domain: Domain, _: *const PayloadData, _: usize) -> c_int {
    push_unnamed(domain)
}

extern "C" fn pop_range() -> c_int {
    pop(None)
}

extern "C" fn pop_range_in(domain: Domain) -> c_int {
    if nccl_schemas(domain).is_some() {
        host::catch_panics(nccl::leave);
    }
    pop(domain)
}

unsafe extern "C" fn pop_range_with_payloads(
    domain: Domain,
    payloads: *const PayloadData,
    count: usize,
) -> c_int {
    if let Some(schemas) = nccl_schemas(domain) {
        // SAFETY: these are this call's arguments.
        let payload = unsafe { first_payload(payloads, count) };
        host::catch_panics(|| nccl::note_communicator(schemas.read(payload)));
    }
    pop_range_in(domain)
}

extern "C" fn end_range_with_payloads(_: Domain, id: u64, _: *const PayloadData, _: usize) {
    end(id);
}

fn nccl_schemas(domain: Domain) -> Option<&'static nccl::Schemas> {
    domain?.nccl.as_deref()
}

extern "C" fn register_string<M: Message>(_: Domain, message: M) -> &'static Text {
    strings::intern(&message.text())
}

extern "C" fn create_domain<M: Message>(name: M) -> Domain {
    strings::create_domain(&name.text())
}

/// Returns the schema's id: its own, or else a new one.
unsafe extern "C" fn register_schema(domain: Domain, schema: *const Schema) -> u64 {
    const HAS_COUNTED_ENTRIES: u64 = 1 << 4 | 1 << 5;
    const HAS_ID: u64 = 1 << 8;
    static NEXT_ID: AtomicU64 = AtomicU64::new(1 << 32);
    // SAFETY: it is null or valid, and every version has these fields.
    let schema = unsafe { schema.as_ref() };
    let Some(schema) = schema.filter(|schema| schema.given_fields & HAS_ID != 0) else {
        return NEXT_ID.fetch_add(1, Relaxed);
    };
    if let Some(schemas) = nccl_schemas(domain)
        && schema.given_fields & HAS_COUNTED_ENTRIES == HAS_COUNTED_ENTRIES
        && !schema.entries.is_null()
    {
        // SAFETY: the schema says that it has this many entries.
        let entries = unsafe { std::slice::from_raw_parts(schema.entries, schema.entry_count) };
        let entries = entries.iter().map(|entry| SchemaEntry {
            name: entry.name.text(),
            flags: entry.flags,
            kind: entry.kind,
            offset: entry.offset,
        });
        host::catch_panics(|| schemas.define(schema.id, entries));
    }
    schema.id
}

macro_rules! hooks {
    ($($id:literal: $function:expr,)+) => { &[$(($id, $function as *const c_void)),+] };
}

/// NVTX makes the functions that are left out do nothing.
///
/// # Safety
/// `extension` is what NVTX passed to `InitializeInjectionNvtxExtension`.
pub unsafe fn install_extension_hooks(extension: &Extension) {
    let with_payloads: &[(usize, _)] = hooks! {
        0: register_schema,
        3: push_range_with_payloads, 4: pop_range_with_payloads, 6: end_range_with_payloads,
    };
    let is_known =
        extension.module == PAYLOAD_EXTENSION && KNOWN_LAYOUTS.contains(&extension.compatibility);
    if !is_known || extension.segment_count == 0 {
        return;
    }
    // SAFETY: there is a segment.
    let segment = unsafe { &*extension.segments };
    for &(id, hook) in (with_payloads.iter()).filter(|&&(id, _)| id < segment.slot_count) {
        // SAFETY: the segment has this slot.
        unsafe { segment.slots.add(id).write(hook) };
    }
}

/// NVTX makes the functions that are left out do nothing.
///
/// # Safety
/// `tables` is the function that NVTX passed to `InitializeInjectionNvtx2`.
pub unsafe fn install_hooks(tables: GetExportTable) {
    let core: &[(c_uint, _)] = hooks! {
        1: mark::<Described>, 2: mark::<Narrow>, 3: mark::<Wide>,
        4: start_range::<Described>, 5: start_range::<Narrow>, 6: start_range::<Wide>,
        7: end_range,
        8: push_range::<Described>, 9: push_range::<Narrow>, 10: push_range::<Wide>,
        11: pop_range,
    };
    let with_domains: &[(c_uint, _)] = hooks! {
        1: mark_in::<Described>,
        2: start_range_in::<Described>, 3: end_range_in,
        4: push_range_in, 5: pop_range_in,
        10: register_string::<Narrow>, 11: register_string::<Wide>,
        12: create_domain::<Narrow>, 13: create_domain::<Wide>,
    };
    // SAFETY: NVTX gives null or this struct.
    let callbacks = unsafe { tables(CALLBACKS_TABLE).as_ref() };
    let callbacks = callbacks.filter(|table| table.size >= size_of::<Callbacks>());
    let Some(get_functions) = callbacks.and_then(|table| table.get_functions) else {
        return;
    };
    for (module, hooks) in [(CORE, core), (CORE2, with_domains)] {
        let (mut table, mut size) = (std::ptr::null(), 0);
        // SAFETY: both are writable.
        if unsafe { get_functions(module, &mut table, &mut size) } == 0 || table.is_null() {
            continue;
        }
        for &(id, hook) in hooks.iter().filter(|&&(id, _)| id < size) {
            // SAFETY: each entry is null, or the place of the function with that id.
            if let Some(place) = unsafe { table.add(id as usize).read().as_mut() } {
                *place = hook;
            }
        }
    }
}
