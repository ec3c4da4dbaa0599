//! As much of D-Bus's wire format as the calls to systemd and logind need.

use holdfast_formats::Invalid;

/// Their answers and signals are a few hundred bytes, or some thousands.
const MOST_BYTES: usize = 1 << 20;
const FIXED_HEADER: usize = 16;

const PATH: u8 = 1;
const INTERFACE: u8 = 2;
const MEMBER: u8 = 3;
const ERROR_NAME: u8 = 4;
const REPLY_SERIAL: u8 = 5;
const DESTINATION: u8 = 6;
const SIGNATURE: u8 = 8;

#[derive(Clone, Debug, PartialEq)]
pub enum Argument<'a> {
    Bool(bool),
    I32(i32),
    U64(u64),
    Text(&'a str),
    Path(&'a str),
    Properties(Vec<(&'a str, Argument<'a>)>),
    /// An empty list of further units, each with its properties.
    NoUnits,
}

/// Whom a call is for.
#[derive(Clone, Copy, Debug)]
pub struct Target {
    pub service: &'static str,
    pub path: &'static str,
    pub interface: &'static str,
}

impl Argument<'_> {
    fn signature(&self) -> &'static str {
        match self {
            Self::Bool(_) => "b",
            Self::I32(_) => "i",
            Self::U64(_) => "t",
            Self::Text(_) => "s",
            Self::Path(_) => "o",
            Self::Properties(_) => "a(sv)",
            Self::NoUnits => "a(sa(sv))",
        }
    }
}

struct Writer(Vec<u8>);

impl Writer {
    fn align(&mut self, to: usize) {
        self.0.resize(self.0.len().next_multiple_of(to), 0);
    }

    fn number<const N: usize>(&mut self, bytes: [u8; N]) {
        self.align(N);
        self.0.extend(bytes);
    }

    fn signature(&mut self, text: &str) {
        self.0.push(text.len() as u8);
        self.0.extend(text.bytes().chain([0]));
    }

    /// Fills in a length, now that what it counts has been written.
    fn count(&mut self, at: usize, from: usize) {
        let length = (self.0.len() - from) as u32;
        self.0[at..at + 4].copy_from_slice(&length.to_le_bytes());
    }

    fn array_of_structs(&mut self, fill: impl FnOnce(&mut Self)) {
        self.number([0; 4]);
        let at = self.0.len() - 4;
        self.align(8);
        let from = self.0.len();
        fill(self);
        self.count(at, from);
    }

    fn put(&mut self, argument: &Argument) {
        match argument {
            Argument::Bool(it) => self.number(u32::from(*it).to_le_bytes()),
            Argument::I32(it) => self.number(it.to_le_bytes()),
            Argument::U64(it) => self.number(it.to_le_bytes()),
            Argument::Text(text) | Argument::Path(text) => {
                self.number((text.len() as u32).to_le_bytes());
                self.0.extend(text.bytes().chain([0]));
            }
            Argument::Properties(all) => self.array_of_structs(|out| {
                for (name, value) in all {
                    out.align(8);
                    out.put(&Argument::Text(name));
                    out.signature(value.signature());
                    out.put(value);
                }
            }),
            Argument::NoUnits => self.array_of_structs(|_| {}),
        }
    }

    fn field(&mut self, code: u8, signature: &str) {
        self.align(8);
        self.0.push(code);
        self.signature(signature);
    }
}

/// A method call. The serial must not be zero.
pub fn call(serial: u32, target: Target, member: &str, arguments: &[Argument]) -> Vec<u8> {
    let mut out = Writer(vec![b'l', 1, 0, 1, 0, 0, 0, 0]);
    out.number(serial.to_le_bytes());
    out.array_of_structs(|out| {
        for (code, value) in [
            (PATH, Argument::Path(target.path)),
            (INTERFACE, Argument::Text(target.interface)),
            (MEMBER, Argument::Text(member)),
            (DESTINATION, Argument::Text(target.service)),
        ] {
            out.field(code, value.signature());
            out.put(&value);
        }
        out.field(SIGNATURE, "g");
        out.signature(&arguments.iter().map(Argument::signature).collect::<String>());
    });
    out.align(8);
    let body = out.0.len();
    arguments.iter().for_each(|it| out.put(it));
    out.count(4, body);
    out.0
}

/// Reads values in order. Each gives `None` past the end.
pub struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
    big_endian: bool,
}

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        let taken = self.bytes.get(self.at..)?.get(..length)?;
        self.at += length;
        Some(taken)
    }

    fn number<const N: usize>(&mut self) -> Option<[u8; N]> {
        self.at = self.at.next_multiple_of(N);
        let mut bytes: [u8; N] = self.take(N)?.try_into().ok()?;
        if self.big_endian {
            bytes.reverse();
        }
        Some(bytes)
    }

    fn terminated(&mut self, length: usize) -> Option<&'a str> {
        let text = str::from_utf8(self.take(length)?).ok();
        self.take(1).and(text)
    }

    fn signature(&mut self) -> Option<&'a str> {
        let [length] = self.number()?;
        self.terminated(length.into())
    }

    pub fn u32(&mut self) -> Option<u32> {
        self.number().map(u32::from_le_bytes)
    }

    /// A string or an object's path.
    pub fn text(&mut self) -> Option<&'a str> {
        let length = self.u32()?;
        self.terminated(length as usize)
    }

    /// A variant that holds a boolean or an unsigned number.
    pub fn variant(&mut self) -> Option<u64> {
        match self.signature()? {
            "b" | "u" => self.u32().map(u64::from),
            "t" => self.number().map(u64::from_le_bytes),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    /// The serial of the call that it answers.
    pub answers: Option<u32>,
    /// The error's name, if the call failed.
    pub error: Option<String>,
    /// The member, if it is a signal.
    pub signal: Option<String>,
    body: Vec<u8>,
    big_endian: bool,
}

impl Message {
    /// Takes the first message off what has arrived, once it is whole.
    pub fn take(arrived: &mut Vec<u8>) -> Result<Option<Self>, Invalid> {
        let Some(&[order, kind, ..]) = arrived.get(..FIXED_HEADER) else { return Ok(None) };
        let mut reader = Reader { bytes: arrived, at: 4, big_endian: order == b'B' };
        let [body, _serial, fields] = [(); 3].map(|()| reader.u32().map_or(usize::MAX, |it| it as usize));
        if !matches!(order, b'l' | b'B') || body.max(fields) > MOST_BYTES {
            return Err("a message is not D-Bus, or is larger than 1 MiB".into());
        }
        let start = (FIXED_HEADER + fields).next_multiple_of(8);
        let Some(body) = arrived.get(start..start + body) else { return Ok(None) };
        let mut message = Self { body: body.to_vec(), big_endian: reader.big_endian, ..Self::default() };
        reader.bytes = &arrived[..FIXED_HEADER + fields];
        message.read_fields(kind, reader).ok_or("a message has a malformed header")?;
        arrived.drain(..start + message.body.len());
        Ok(Some(message))
    }

    fn read_fields(&mut self, kind: u8, mut reader: Reader) -> Option<()> {
        const RETURN: u8 = 2;
        const ERROR: u8 = 3;
        const SIGNAL: u8 = 4;
        while reader.at < reader.bytes.len() {
            reader.at = reader.at.next_multiple_of(8);
            let [code] = reader.number()?;
            match (kind, code, reader.signature()?) {
                (RETURN | ERROR, REPLY_SERIAL, "u") => self.answers = Some(reader.u32()?),
                (ERROR, ERROR_NAME, "s") => self.error = Some(reader.text()?.into()),
                (SIGNAL, MEMBER, "s") => self.signal = Some(reader.text()?.into()),
                (.., "s" | "o") => _ = reader.text()?,
                (.., "g") => _ = reader.signature()?,
                (.., "u") => _ = reader.u32()?,
                _ => return None,
            }
        }
        Some(())
    }

    pub fn body(&self) -> Reader<'_> {
        Reader { bytes: &self.body, at: 0, big_endian: self.big_endian }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Big-endian, answering call 7 with a variant that holds 5,000,000.
    const ANSWER: &[u8] = b"B\x02\0\x01\0\0\0\x10\0\0\0\x09\0\0\0\x0f\x05\x01u\0\0\0\0\x07\x08\x01g\0\x01v\0\0\
        \x01t\0\0\0\0\0\0\0\0\0\0\0\x4c\x4b\x40";

    #[test]
    fn a_message_is_taken_only_when_whole() {
        for length in 0..ANSWER.len() {
            assert_eq!(Message::take(&mut ANSWER[..length].to_vec()), Ok(None));
        }
        let mut arrived = [ANSWER, b"l"].concat();
        let message = Message::take(&mut arrived).unwrap().unwrap();
        assert_eq!((message.answers, message.body().variant(), arrived), (Some(7), Some(5_000_000), b"l".to_vec()));
    }

    #[test]
    fn a_damaged_message_is_an_error_or_a_message_and_never_a_panic() {
        let mut refused = 0;
        for (at, byte) in (0..ANSWER.len()).flat_map(|at| (0..=255).map(move |byte| (at, byte))) {
            let mut damaged = ANSWER.to_vec();
            damaged[at] = byte;
            match Message::take(&mut damaged) {
                Ok(message) => message.iter().for_each(|it| _ = (it.body().variant(), it.body().text())),
                Err(_) => refused += 1,
            }
        }
        assert!(refused > 0);
    }

    #[test]
    fn properties_are_aligned_as_the_specification_says() {
        let target = Target { service: "a.b", path: "/", interface: "a.b" };
        let arguments = [Argument::Properties(vec![("M", Argument::U64(9))]), Argument::NoUnits];
        let message = Message::take(&mut call(1, target, "Set", &arguments)).unwrap().unwrap();
        let expected = b"\x18\0\0\0\0\0\0\0\x01\0\0\0M\0\x01t\0\0\0\0\0\0\0\0\x09\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";
        assert_eq!(message.body, expected);
    }
}
