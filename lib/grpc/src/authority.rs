//! Replaces `:authority` in what an HTTP/2 client sends.
//!
//! Go and C gRPC clients put the socket's path there, and the h2 crate resets such a stream. The
//! value cannot be patched in place: it may be Huffman-coded, and later requests refer to it by
//! its place in a table. So each header block is decoded, and written again with no compression.

use bytes::{BufMut, BytesMut};
use holdfast_formats::{Invalid, invalid};
use loona_hpack::Decoder;
use loona_hpack::encoder::encode_integer;

pub const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
pub const HEADERS: u8 = 1;
pub const CONTINUATION: u8 = 9;
pub const END_STREAM: u8 = 0x01;
pub const END_HEADERS: u8 = 0x04;
pub const PADDED: u8 = 0x08;
pub const PRIORITY: u8 = 0x20;

const FRAME_HEAD: usize = 9;
/// HTTP/2's default frame size, which is also hyper's limit on a request's headers.
const LIMIT: usize = 16 * 1024;
/// HTTP/2's default, which the server does not raise.
const TABLE_SIZE: usize = 4096;

pub struct Rewriter {
    greeted: bool,
    unread: BytesMut,
    decoder: Decoder<'static>,
    unfinished: Option<Block>,
}

/// The headers of one request, which may arrive in several frames.
struct Block {
    stream: [u8; 4],
    end_stream: u8,
    bytes: Vec<u8>,
}

impl Default for Rewriter {
    fn default() -> Self {
        Self::new()
    }
}

impl Rewriter {
    pub fn new() -> Self {
        let mut decoder = Decoder::new();
        decoder.set_max_allowed_table_size(TABLE_SIZE);
        Self { greeted: false, unread: BytesMut::new(), decoder, unfinished: None }
    }

    /// Takes the client's next bytes, and adds to `out` each frame that they complete.
    pub fn feed(&mut self, bytes: &[u8], out: &mut BytesMut) -> Result<(), Invalid> {
        self.unread.put_slice(bytes);
        if !self.greeted {
            if !self.unread.iter().zip(PREFACE).all(|(sent, expected)| sent == expected) {
                return Err("the client does not speak HTTP/2".into());
            }
            if self.unread.len() < PREFACE.len() {
                return Ok(());
            }
            out.put(self.unread.split_to(PREFACE.len()));
            self.greeted = true;
        }
        while let Some(&[high, middle, low, kind, flags, stream @ ..]) = self.unread.first_chunk::<FRAME_HEAD>() {
            let length = u32::from_be_bytes([0, high, middle, low]) as usize;
            if length > LIMIT {
                return Err(invalid!("a frame is larger than the limit of {LIMIT} bytes"));
            }
            if self.unread.len() < FRAME_HEAD + length {
                break;
            }
            let frame = self.unread.split_to(FRAME_HEAD + length);
            let payload = &frame[FRAME_HEAD..];
            let block = match (kind, self.unfinished.take()) {
                (HEADERS, None) => {
                    let bytes = fragment(flags, payload).ok_or("a HEADERS frame is shorter than its flags say")?;
                    Block { stream, end_stream: flags & END_STREAM, bytes: bytes.to_vec() }
                }
                (CONTINUATION, Some(mut block)) if block.stream == stream => {
                    block.bytes.extend(payload);
                    block
                }
                (_, Some(_)) => return Err("another frame interrupts a request's headers".into()),
                (_, None) => {
                    out.put_slice(&frame);
                    continue;
                }
            };
            if block.bytes.len() > LIMIT {
                return Err(too_many_headers().into());
            } else if flags & END_HEADERS == 0 {
                self.unfinished = Some(block);
            } else {
                let plain = self.recode(&block.bytes)?;
                put_frame(out, HEADERS, END_HEADERS | block.end_stream, block.stream, &plain);
            }
        }
        Ok(())
    }

    fn recode(&mut self, block: &[u8]) -> Result<Vec<u8>, Invalid> {
        let mut plain = Vec::new();
        let decoded = self.decoder.decode_with_cb(block, |name, value| {
            // One byte of input can stand for kilobytes from the table.
            if plain.len() <= LIMIT {
                // A zero starts a field that is spelled out and enters no table.
                plain.push(0);
                for text in [&*name, if *name == *b":authority" { b"localhost" } else { &*value }] {
                    plain.extend(encode_integer(text.len(), 7));
                    plain.extend(text);
                }
            }
        });
        decoded.map_err(|error| invalid!("a request's headers cannot be decoded: {error}"))?;
        if plain.len() > LIMIT { Err(too_many_headers().into()) } else { Ok(plain) }
    }
}

fn too_many_headers() -> String {
    format!("a request's headers are larger than the limit of {LIMIT} bytes")
}

/// A HEADERS frame's payload without its padding and priority, which mean nothing to the server.
fn fragment(flags: u8, mut payload: &[u8]) -> Option<&[u8]> {
    if flags & PADDED != 0 {
        let (&padding, rest) = payload.split_first()?;
        payload = rest.get(..rest.len().checked_sub(padding.into())?)?;
    }
    if flags & PRIORITY != 0 { payload.get(5..) } else { Some(payload) }
}

pub fn put_frame(out: &mut BytesMut, kind: u8, flags: u8, stream: [u8; 4], payload: &[u8]) {
    out.put_uint(payload.len() as u64, 3);
    out.put_slice(&[kind, flags]);
    out.put_slice(&stream);
    out.put_slice(payload);
}
