//! How to get a caller's registers from its callee's.

use std::ops::Range;

use super::{Failure, expression};
use crate::x86_64::{FP, IP, SP};
use crate::{Memory, Registers};

/// The canonical frame address, as the base of a formula: the caller's stack pointer.
pub(crate) const CFA: u8 = 0xff;
const MOST_LOADS: usize = 3;

/// `base + offsets[0]`, and then for each load `*value + offsets[n]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Formula {
    pub(super) base: u8,
    loads: u8,
    offsets: [i32; MOST_LOADS + 1],
}

impl Formula {
    pub(crate) fn register(base: u8) -> Self {
        Self {
            base,
            loads: 0,
            offsets: [0; _],
        }
    }

    pub(crate) fn plus(mut self, amount: i32) -> Option<Self> {
        let offset = &mut self.offsets[usize::from(self.loads)];
        *offset = offset.checked_add(amount)?;
        Some(self)
    }

    pub(crate) fn loaded(mut self) -> Option<Self> {
        self.loads += 1;
        (usize::from(self.loads) <= MOST_LOADS).then_some(self)
    }

    fn evaluate(
        &self,
        registers: &Registers,
        cfa: Option<u64>,
        stack: &impl Memory,
    ) -> Result<u64, Failure> {
        let base = match self.base {
            CFA => cfa,
            register => registers.get(register),
        };
        let mut value = base
            .ok_or(Failure::NoCaller)?
            .wrapping_add_signed(self.offsets[0].into());
        for &offset in &self.offsets[1..=usize::from(self.loads)] {
            let loaded = stack.word(value).ok_or(Failure::StackEnded)?;
            value = loaded.wrapping_add_signed(offset.into());
        }
        Ok(value)
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Source {
    Undefined,
    Formula(Formula),
    /// The value of a DWARF expression.
    Expression(Box<[u8]>),
    /// The word at the address that a DWARF expression gives.
    AtExpression(Box<[u8]>),
}

impl Source {
    pub(super) fn evaluate(
        &self,
        registers: &Registers,
        cfa: Option<u64>,
        stack: &impl Memory,
    ) -> Result<u64, Failure> {
        match self {
            Self::Undefined => Err(Failure::NoCaller),
            Self::Formula(formula) => formula.evaluate(registers, cfa, stack),
            Self::Expression(code) => expression::evaluate(code, registers, cfa, stack),
            Self::AtExpression(code) => {
                let address = expression::evaluate(code, registers, cfa, stack)?;
                stack.word(address).ok_or(Failure::StackEnded)
            }
        }
    }
}

/// The rule for one instruction.
#[derive(Clone, Debug)]
pub struct Rule {
    pub(super) cfa: Source,
    /// Callee-saved registers that are not listed keep their values.
    pub(super) registers: Box<[(u8, Source)]>,
    pub(crate) is_signal_frame: bool,
    /// The caller may be on another stack.
    pub(crate) leaves_stack: bool,
    /// How far the function reaches before and after the instruction.
    pub(crate) extent: (u64, u64),
}

impl Rule {
    pub(crate) fn new(cfa: Source, registers: Vec<(u8, Source)>) -> Self {
        Self {
            cfa,
            registers: registers.into(),
            is_signal_frame: false,
            leaves_stack: false,
            extent: (0, 0),
        }
    }

    /// For a frame that holds `size` bytes under its return address, the first of them the
    /// caller's frame pointer, at an instruction `within` bytes into its function.
    pub fn fixed_frame(size: i32, within: u64) -> Option<Self> {
        let mut rule = Self::framed(Formula::register(SP).plus(size)?.plus(8)?, size > 0)?;
        rule.extent = (within, 1);
        Some(rule)
    }

    /// For a function that has moved to another stack, but left the frame pointer on the old one.
    pub fn switched_stack(within: u64) -> Option<Self> {
        let mut rule = Self::framed(Formula::register(FP).plus(16)?, true)?;
        (rule.extent, rule.leaves_stack) = ((within, 1), true);
        Some(rule)
    }

    fn framed(cfa: Formula, saves_frame_pointer: bool) -> Option<Self> {
        let saved = |offset| {
            Some(Source::Formula(
                Formula::register(CFA).plus(offset)?.loaded()?,
            ))
        };
        let mut registers = vec![(IP, saved(-8)?)];
        registers.extend(
            saved(-16)
                .filter(|_| saves_frame_pointer)
                .map(|at| (FP, at)),
        );
        Some(Self::new(Source::Formula(cfa), registers))
    }

    /// For a thread's outermost frame.
    pub fn root() -> Self {
        Self::new(Source::Undefined, Vec::new())
    }

    pub(crate) fn is_root(&self) -> bool {
        let defines_ip = |(register, source): &(u8, Source)| {
            *register == IP && !matches!(source, Source::Undefined)
        };
        !self.registers.iter().any(defines_ip)
    }

    /// The function's addresses, given the address at which the rule was found.
    pub fn function(&self, address: u64) -> Range<u64> {
        address.wrapping_sub(self.extent.0)..address.wrapping_add(self.extent.1)
    }

    pub(crate) fn apply(
        &self,
        callee: &Registers,
        stack: &impl Memory,
    ) -> Result<Registers, Failure> {
        let cfa = self.cfa.evaluate(callee, None, stack)?;
        let mut caller = callee.preserved();
        caller.set(SP, Some(cfa));
        for (register, source) in &self.registers {
            let value = source.evaluate(callee, Some(cfa), stack);
            if *register == IP {
                value?;
            }
            caller.set(*register, value.ok());
        }
        Ok(caller)
    }
}
