//! A JSON scanner that hands out values as the bytes they are written in.
//!
//! A library would refuse the bare backslashes that PyTorch writes, and would round its times,
//! which have more digits than a double holds.

const MAX_DEPTH: u32 = 128;

/// Why scanning stopped, at the cursor's position.
#[derive(Clone, Copy, Debug)]
pub enum Stop {
    NeedMore,
    Expected(&'static str),
}

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    bytes: &'a [u8],
    pub at: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8], at: usize) -> Self {
        Self { bytes, at }
    }

    /// Runs `scan` on a copy. A cursor stays in registers only if no call is given its address.
    #[inline(always)]
    pub fn on_copy<T>(&mut self, scan: impl FnOnce(&mut Self) -> T) -> T {
        let mut copy = *self;
        let result = scan(&mut copy);
        self.at = copy.at;
        result
    }

    /// The next byte that is not white space.
    #[inline(always)]
    pub fn peek(&mut self) -> Result<u8, Stop> {
        loop {
            let byte = self.byte(self.at)?;
            if byte > b' ' || !matches!(byte, b' ' | b'\n' | b'\r' | b'\t') {
                return Ok(byte);
            }
            self.at += 1;
        }
    }

    #[inline(always)]
    pub fn eat(&mut self, byte: u8) -> Result<bool, Stop> {
        if self.peek()? != byte {
            return Ok(false);
        }
        self.at += 1;
        Ok(true)
    }

    #[inline(always)]
    pub fn expect(&mut self, byte: u8, what: &'static str) -> Result<(), Stop> {
        match self.eat(byte)? {
            true => Ok(()),
            false => Err(Stop::Expected(what)),
        }
    }

    /// Whether another member follows in the object or array that `close` ends.
    #[inline(always)]
    pub fn has_next(&mut self, close: u8, is_first: bool) -> Result<bool, Stop> {
        if self.eat(close)? {
            return Ok(false);
        }
        match (is_first, close) {
            (true, _) => {}
            (false, b'}') => self.expect(b',', "`,` or `}`")?,
            (false, _) => self.expect(b',', "`,` or `]`")?,
        }
        Ok(true)
    }

    /// A member's name without its quotes, and the colon after it.
    #[inline(always)]
    pub fn key(&mut self) -> Result<&'a [u8], Stop> {
        self.expect(b'"', "a name in double quotes")?;
        let start = self.at;
        self.rest_of_string()?;
        let key = &self.bytes[start..self.at - 1];
        self.expect(b':', "`:`")?;
        Ok(key)
    }

    /// `member` is given each name, and must pass over its value.
    #[inline(always)]
    pub fn object(
        &mut self,
        mut member: impl FnMut(&mut Self, &'a [u8]) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        self.expect(b'{', "an object")?;
        let mut is_first = true;
        while self.has_next(b'}', std::mem::take(&mut is_first))? {
            let key = self.key()?;
            member(self, key)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub fn array(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        self.expect(b'[', "an array")?;
        let mut is_first = true;
        while self.has_next(b']', std::mem::take(&mut is_first))? {
            item(self)?;
        }
        Ok(())
    }

    /// Any value, checked but not converted.
    #[inline(always)]
    pub fn value(&mut self) -> Result<&'a [u8], Stop> {
        self.value_within(MAX_DEPTH)
    }

    #[inline(always)]
    pub fn since(&self, start: usize) -> &'a [u8] {
        &self.bytes[start..self.at]
    }

    /// Moves back to a value that turned out to be wrong, so that the error points at it.
    pub fn reject(&mut self, value: &[u8], expected: &'static str) -> Stop {
        self.at = value.as_ptr().addr() - self.bytes.as_ptr().addr();
        Stop::Expected(expected)
    }

    #[inline(always)]
    fn value_within(&mut self, depth: u32) -> Result<&'a [u8], Stop> {
        let first = self.peek()?;
        let start = self.at;
        match first {
            b'"' => {
                self.at += 1;
                self.rest_of_string()?;
            }
            b'-' | b'0'..=b'9' => self.number()?,
            _ => self.on_copy(|copy| copy.rarer_value(first, depth))?,
        }
        Ok(self.since(start))
    }

    #[inline(never)]
    fn rarer_value(&mut self, first: u8, depth: u32) -> Result<(), Stop> {
        let word: &[u8] = match first {
            b'{' | b'[' if depth == 0 => {
                return Err(Stop::Expected("at most 128 levels of nesting"));
            }
            b'{' => return self.object(|cursor, _| cursor.value_within(depth - 1).map(drop)),
            b'[' => {
                return self
                    .on_copy(|copy| copy.array(|cursor| cursor.value_within(depth - 1).map(drop)));
            }
            b't' => b"true",
            b'f' => b"false",
            _ => b"null",
        };
        for (at, &letter) in (self.at..).zip(word) {
            if self.byte(at)? != letter {
                return Err(Stop::Expected("a value"));
            }
        }
        self.at += word.len();
        Ok(())
    }

    #[inline(always)]
    fn byte(&self, at: usize) -> Result<u8, Stop> {
        self.bytes.get(at).copied().ok_or(Stop::NeedMore)
    }

    #[inline(always)]
    fn number(&mut self) -> Result<(), Stop> {
        self.at += usize::from(self.byte(self.at)? == b'-');
        let mut next = self.digits()?;
        if next == b'.' {
            self.at += 1;
            next = self.digits()?;
        }
        if matches!(next, b'e' | b'E') {
            self.at += 1 + usize::from(matches!(self.byte(self.at + 1)?, b'+' | b'-'));
            self.digits()?;
        }
        Ok(())
    }

    /// Returns the byte after them.
    #[inline(always)]
    fn digits(&mut self) -> Result<u8, Stop> {
        let start = self.at;
        let end = self.find(start, |word| {
            let offsets = word ^ every(b'0');
            (offsets.wrapping_add(every(0x80 - 10)) | offsets) & every(0x80)
        })?;
        self.at = end;
        let next = self.byte(end)?;
        (end > start)
            .then_some(next)
            .ok_or(Stop::Expected("a digit"))
    }

    /// The first byte from `at` on that `marks` sets a bit in, looking at eight bytes at a time.
    #[inline(always)]
    fn find(&self, mut at: usize, marks: impl Fn(u64) -> u64) -> Result<usize, Stop> {
        loop {
            let rest = self.bytes.get(at..).ok_or(Stop::NeedMore)?;
            let word = rest.first_chunk().copied().unwrap_or_else(|| padded(rest));
            match marks(u64::from_le_bytes(word)) {
                0 => at += 8,
                found => return Ok(at + found.trailing_zeros() as usize / 8),
            }
        }
    }

    #[inline(always)]
    fn rest_of_string(&mut self) -> Result<(), Stop> {
        loop {
            self.at = self.find(self.at, |word| {
                let equal = |byte| below(word ^ every(byte), 1);
                equal(b'"') | equal(b'\\') | below(word, b' ')
            })?;
            match self.byte(self.at)? {
                b'"' => {
                    self.at += 1;
                    return Ok(());
                }
                b'\\' => self.on_copy(Self::backslash)?,
                _ => return Err(Stop::Expected("a closing `\"`, not a control character")),
            }
        }
    }

    /// Whether it starts a valid escape is settled when the string is decoded.
    #[cold]
    fn backslash(&mut self) -> Result<(), Stop> {
        let is_pair = match self.byte(self.at + 1)? {
            b'\\' => true,
            b'"' => !self.must_close_string(self.at + 2)?,
            _ => false,
        };
        self.at += 1 + usize::from(is_pair);
        Ok(())
    }

    /// A name that ends in a bare backslash seems to escape its own closing quote. That shows in
    /// what follows: a line break or the next member's name, as no valid string could go on.
    fn must_close_string(&self, after_quote: usize) -> Result<bool, Stop> {
        let mut at = after_quote;
        loop {
            match self.byte(at)? {
                b' ' | b',' | b'{' | b'}' | b']' => at += 1,
                b'\n' | b'\r' | b'\t' => return Ok(true),
                b'"' => return Ok(at > after_quote && self.byte(at + 1)?.is_ascii_alphabetic()),
                _ => return Ok(false),
            }
        }
    }
}

const fn every(byte: u8) -> u64 {
    u64::from_le_bytes([byte; 8])
}

/// Marks the first byte under `limit`. Marks after that one may be wrong.
fn below(word: u64, limit: u8) -> u64 {
    word.wrapping_sub(every(limit)) & !word & every(0x80)
}

/// Zeros end both a string and a number, at a position past the end.
#[cold]
fn padded(rest: &[u8]) -> [u8; 8] {
    let mut word = [0; 8];
    word[..rest.len()].copy_from_slice(rest);
    word
}
