//! Reads a whole trace file, in one pass, into rows and tables.

use profd_capture::proto::Device;

use super::fields::Fields;
use super::json::{Cursor, Stop};
use super::kineto::{self, Meaning, small};
use super::rows::Ordering;
use super::source::Source;
use super::tables::Tables;
use super::values::integer;
use crate::ImportError;

pub struct Document {
    pub rows: Ordering,
    pub tables: Tables,
    pub earliest_ns: Option<i64>,
    pub unsupported_events: u64,
    pub is_cut_short: bool,
}

impl Document {
    pub fn read(source: &mut Source, rows: Ordering) -> Result<Self, ImportError> {
        let mut document = Self {
            rows,
            tables: Tables::default(),
            earliest_ns: None,
            unsupported_events: 0,
            is_cut_short: false,
        };
        let is_whole = match source.scan(|cursor| cursor.peek())? {
            Some(b'{') => document.read_object(source)?,
            Some(b'[') => document.read_events(source, true)?,
            None if source.broke_off => false,
            _ => return Err(source.not_json()?),
        };
        if is_whole {
            let nothing_more = Err::<(), _>(Stop::Expected("the end of the file"));
            source.scan(|cursor| cursor.peek().and(nothing_more))?;
        }
        document.is_cut_short = !is_whole || source.broke_off;
        let starts = document.tables.steps.iter().map(|step| step.span.start_ns);
        document.earliest_ns = starts.chain(document.earliest_ns).min();
        Ok(document)
    }

    /// Returns whether the file holds the object's end.
    fn read_object(&mut self, source: &mut Source) -> Result<bool, ImportError> {
        source.scan(|cursor| cursor.expect(b'{', "an object"))?;
        let (mut is_first, mut has_events) = (true, false);
        loop {
            let member = source.scan(|cursor| {
                if !cursor.has_next(b'}', is_first)? {
                    return Ok(None);
                }
                let key = cursor.key()?;
                let is_events = key == b"traceEvents";
                if !is_events {
                    property(&mut self.tables, key, cursor)?;
                }
                Ok(Some(is_events))
            })?;
            match member {
                None => return Ok(false),
                Some(None) if has_events => return Ok(true),
                Some(None) => {
                    return Err(ImportError::NotATrace("a JSON file with no `traceEvents`"));
                }
                Some(Some(true)) if !self.read_events(source, false)? => return Ok(false),
                Some(Some(is_events)) => has_events |= is_events,
            }
            is_first = false;
        }
    }

    /// Whether the array was whole. A bare one may turn out not to be a trace at all.
    fn read_events(&mut self, source: &mut Source, is_bare: bool) -> Result<bool, ImportError> {
        let opened = source.scan(|cursor| cursor.expect(b'[', "an array of events"))?;
        if opened.is_none() {
            return Ok(false);
        }
        let foreign = ImportError::NotATrace("a JSON array of something other than events");
        if is_bare && source.scan(starts_with_event)? == Some(false) {
            return Err(foreign);
        }
        let mut is_first = true;
        loop {
            let meaning = source.scan(|cursor| {
                if !cursor.has_next(b']', is_first)? {
                    return Ok(None);
                }
                let mut event = Fields::default();
                event.scan(cursor)?;
                // Some writers end the array so, to avoid a last comma.
                if event.whole == b"{}" && cursor.peek()? == b']' {
                    return Ok(Some(Meaning::Nothing));
                }
                let meaning = kineto::interpret(&event, &mut self.tables);
                (meaning.map(Some)).map_err(|(value, expected)| cursor.reject(value, expected))
            })?;
            match meaning {
                None => return Ok(false),
                Some(None) => return Ok(true),
                Some(Some(Meaning::RawEvent(row))) => {
                    let earliest_ns = self.earliest_ns.get_or_insert(row.span.start_ns);
                    *earliest_ns = row.span.start_ns.min(*earliest_ns);
                    self.rows.push(row)?;
                }
                Some(Some(Meaning::Unsupported)) => self.unsupported_events += 1,
                Some(Some(Meaning::Nothing)) => {}
            }
            is_first = false;
        }
    }
}

/// Looks ahead without moving on.
fn starts_with_event(cursor: &mut Cursor<'_>) -> Result<bool, Stop> {
    let start = cursor.at;
    let mut event = Fields::default();
    let first = cursor.peek()?;
    if first == b'{' {
        event.scan(cursor)?;
    } else if first != b']' {
        cursor.value()?;
    }
    cursor.at = start;
    Ok(first == b']' || !event.phase.is_empty())
}

/// A member of the outermost object, other than the events.
fn property(tables: &mut Tables, key: &[u8], cursor: &mut Cursor<'_>) -> Result<(), Stop> {
    match (key, cursor.peek()?) {
        (b"distributedInfo", b'{') => cursor.object(|cursor, key| {
            let value = small(cursor.value()?);
            match key {
                b"rank" => tables.rank = value,
                b"world_size" => tables.world_size = value,
                _ => {}
            }
            Ok(())
        })?,
        (b"deviceProperties", b'[') => cursor.array(|cursor| {
            let (mut device, mut index, mut name) = (Device::default(), None, None);
            cursor.object(|cursor, key| {
                let value = cursor.value()?;
                let number = small(value).unwrap_or(0);
                match key {
                    b"id" => index = small(value),
                    b"name" => name = Some(tables.text(value)),
                    b"computeMajor" => device.compute_major = number,
                    b"computeMinor" => device.compute_minor = number,
                    b"numSms" => device.multiprocessors = number,
                    b"maxThreadsPerMultiprocessor" => device.threads_per_multiprocessor = number,
                    b"maxBlocksPerMultiprocessor" => device.blocks_per_multiprocessor = number,
                    b"regsPerMultiprocessor" => device.registers_per_multiprocessor = number,
                    b"sharedMemPerMultiprocessor" => {
                        device.shared_bytes_per_multiprocessor = number
                    }
                    b"totalGlobalMem" => {
                        device.memory_bytes = integer(value).unwrap_or(0).max(0) as u64
                    }
                    _ => {}
                }
                Ok(())
            })?;
            let named = index
                .zip(name)
                .map(|(index, name)| (Device { index, ..device }, name));
            tables.devices.extend(named);
            Ok(())
        })?,
        (b"baseTimeNanoseconds", _) => {
            let value = cursor.value()?;
            let base = integer(value).and_then(|base| base.try_into().ok());
            tables.base_time_ns =
                base.ok_or_else(|| cursor.reject(value, "a time in nanoseconds"))?;
        }
        (b"host_name", b'"') => tables.host = Some(tables.text(cursor.value()?)),
        _ => _ = cursor.value()?,
    }
    Ok(())
}
