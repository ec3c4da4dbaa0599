//! The parsers of what comes over a socket or from a growing file.

use bytes::BytesMut;
use holdfast_cni::kernel::netlink::{self, Attributes};
use holdfast_core::server::log::{Options, Printer};
use holdfast_cri::spdy;
use holdfast_grpc::authority::{PREFACE, Rewriter};
use holdfast_host::dbus::wire::Message;
use holdfast_proxy::framing::Scanner;

/// Has `read` take the input whole, and in pieces of the size that its first byte gives. Both must come to the same.
fn whole_and_cut<T: PartialEq + std::fmt::Debug>(input: &[u8], read: impl Fn(Vec<&[u8]>) -> T) -> Option<(&[u8], T)> {
    let (size, bytes) = input.split_first()?;
    let whole = read(vec![bytes]);
    assert_eq!(whole, read(bytes.chunks(usize::from(*size) + 1).collect()));
    Some((bytes, whole))
}

fn rewrite(pieces: Vec<&[u8]>) -> Option<BytesMut> {
    let mut rewriter = Rewriter::new();
    let mut out = BytesMut::new();
    [PREFACE].into_iter().chain(pieces).try_for_each(|piece| rewriter.feed(piece, &mut out)).ok()?;
    Some(out)
}

/// Repaired frames are good ones, which a second repair leaves as they are.
pub fn hpack(input: &[u8]) {
    if let Some((_, Some(repaired))) = whole_and_cut(input, rewrite) {
        assert_eq!(rewrite(vec![&repaired[PREFACE.len()..]]), Some(repaired));
    }
}

/// Wherever hyper's own parser sees both ways of framing in a head, so does ours.
pub fn http_framing(input: &[u8]) {
    let scan = |pieces: Vec<&[u8]>| {
        let mut scanner = Scanner::default();
        pieces.into_iter().any(|piece| scanner.finds_both(piece))
    };
    let Some((bytes, is_found)) = whole_and_cut(input, scan) else { return };
    let mut headers = [httparse::EMPTY_HEADER; 100];
    let mut request = httparse::Request::new(&mut headers);
    if request.parse(bytes).is_ok_and(|it| it.is_complete()) {
        let has = |name: &str| request.headers.iter().any(|it| it.name.eq_ignore_ascii_case(name));
        assert!(is_found || !(has("content-length") && has("transfer-encoding")));
    }
}

/// A frame of data that is written again reads the same, and the outcome in it is read without a panic.
pub fn spdy(mut input: &[u8]) {
    while let Some((head, rest)) = input.split_first_chunk() {
        let (frame, length) = spdy::read_head(*head);
        let Some((payload, rest)) = rest.split_at_checked(length) else { return };
        if let spdy::Frame::Data(stream) = frame {
            assert_eq!(stream.data(payload).first_chunk().map(|head| spdy::read_head(*head)), Some((frame, length)));
            let _ = spdy::exit_code(payload);
        }
        input = rest;
    }
}

pub fn dbus(input: &[u8]) {
    let take_all = |pieces: Vec<&[u8]>| {
        let mut arrived = Vec::new();
        let mut messages = Vec::new();
        for piece in pieces {
            arrived.extend(piece);
            while let Some(message) = Message::take(&mut arrived).ok()? {
                messages.push(message);
            }
        }
        Some(messages)
    };
    for message in whole_and_cut(input, take_all).and_then(|(_, all)| all).unwrap_or_default() {
        let mut body = message.body();
        let _ = (message.body().variant(), body.u32(), body.text(), body.text(), body.variant());
    }
}

/// Walks the attributes of each message, and those inside them.
pub fn netlink(input: &[u8]) {
    fn walk(attributes: Attributes<'_>, depth: u8) -> usize {
        let sizes = attributes.take(32).map(|(kind, value)| {
            let _ = (attributes.text(kind), attributes.number(kind), attributes.ip(kind));
            assert!(depth == 0 || walk(Attributes::after(0, value), depth - 1) <= value.len());
            4 + value.len()
        });
        sizes.sum()
    }
    let _ = netlink::read_answer(input, 1, &mut |body| assert!(walk(Attributes::after(0, body), 3) <= body.len()));
}

/// `limitBytes` cuts the output, and changes nothing before the cut.
pub fn log_lines(input: &[u8]) {
    let print = |limit| {
        move |pieces: Vec<&[u8]>| {
            let mut printer = Printer::new(Options { timestamps: true, limit, ..Options::default() });
            let mut out = Vec::new();
            pieces.into_iter().for_each(|piece| printer.feed(piece, &mut out));
            printer.end_record(&mut out);
            out
        }
    };
    let Some((bytes, all)) = whole_and_cut(input, print(None)) else { return };
    assert_eq!(print(Some(40))(vec![bytes]), all[..all.len().min(40)]);
}
