//! The `Column` message of `chunk.proto`. Most of its values take one byte, and prost's own code,
//! which reads them one by one, took a fifth of the time of a pass over a capture.

use prost::bytes::{Buf, BufMut};
use prost::encoding::{self, DecodeContext, WireType};
use prost::{DecodeError, Message};

use crate::zigzag;

pub(crate) const VALUES_FIELD: u32 = 1;
pub(crate) const DELTA_FIELD: u32 = 2;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Column {
    pub values: Vec<i64>,
    pub delta: bool,
}

impl Column {
    fn add_packed(&mut self, mut packed: &[u8]) -> Result<(), DecodeError> {
        const AT_ONCE: usize = 16;
        (self.values).reserve(packed.iter().filter(|byte| byte.is_ascii()).count());
        while !packed.is_empty() {
            match packed.split_first_chunk::<AT_ONCE>() {
                Some((small, rest)) if small.is_ascii() => {
                    self.values
                        .extend(small.map(|byte| zigzag::decode(byte.into())));
                    packed = rest;
                }
                _ => (self.values).push(zigzag::decode(encoding::decode_varint(&mut packed)?)),
            }
        }
        Ok(())
    }
}

impl Message for Column {
    fn merge_field(
        &mut self,
        field: u32,
        kind: WireType,
        input: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        match (field, kind) {
            (VALUES_FIELD, WireType::LengthDelimited) => {
                let mut packed = prost::bytes::Bytes::new();
                encoding::bytes::merge(kind, &mut packed, input, context)?;
                self.add_packed(&packed)
            }
            (VALUES_FIELD, _) => {
                encoding::sint64::merge_repeated(kind, &mut self.values, input, context)
            }
            (DELTA_FIELD, _) => encoding::bool::merge(kind, &mut self.delta, input, context),
            _ => encoding::skip_field(kind, field, input, context),
        }
    }

    fn encode_raw(&self, output: &mut impl BufMut) {
        encoding::sint64::encode_packed(VALUES_FIELD, &self.values, output);
        encoding::bool::encode(DELTA_FIELD, &self.delta, output);
    }

    fn encoded_len(&self) -> usize {
        encoding::sint64::encoded_len_packed(VALUES_FIELD, &self.values)
            + encoding::bool::encoded_len(DELTA_FIELD, &self.delta)
    }

    fn clear(&mut self) {
        *self = Self::default();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_reads_what_prost_writes_packed_or_not_and_refuses_a_value_that_is_cut() {
        let runs = (0..40).flat_map(|length| (-64..length - 64).chain([64, i64::MIN >> length]));
        let mut column = Column {
            values: runs.collect(),
            delta: true,
        };
        let mut bytes = column.encode_to_vec();
        assert_eq!(bytes.len(), column.encoded_len());
        encoding::sint64::encode(VALUES_FIELD, &-300, &mut bytes);
        encoding::uint64::encode(9, &1, &mut bytes);
        column.values.push(-300);
        assert_eq!(Column::decode(&bytes[..]), Ok(column));
        assert!(Column::decode(&[0x0a, 2, 1, 0x80][..]).is_err());
    }
}
