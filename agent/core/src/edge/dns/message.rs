//! Queries and replies as bytes.

use domain::base::iana::{Class, Opcode, OptRcode};
use domain::base::message_builder::{PushError, RecordSectionBuilder};
use domain::base::{Message, MessageBuilder, Name, Serial, StaticCompressor, ToName, Ttl};
use domain::rdata::{A, Aaaa, Cname, Ptr, Soa, Srv, Txt};

use super::lookup::{Answer, Data, Rcode, Record, Rtype};

/// The longest query, and the longest reply over UDP.
pub const MAX_DATAGRAM: u16 = 4096;
/// What a client without EDNS can take.
const PLAIN_DATAGRAM: u16 = 512;
const OPT_BYTES: usize = 11;
const TTL: Ttl = Ttl::from_secs(5);

type Target = StaticCompressor<Vec<u8>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Udp,
    Tcp,
}

/// A well-formed question.
#[derive(Clone)]
pub struct Query {
    /// In lower case, with no final dot.
    pub name: String,
    pub kind: Rtype,
    pub transport: Transport,
    /// With its EDNS version, where it has one.
    edns: Option<(u8, u16)>,
    message: Message<Vec<u8>>,
}

impl Query {
    /// `Err` holds the refusal, or nothing for what is no query: to answer a reply could start an endless exchange.
    pub fn read(bytes: &[u8], transport: Transport) -> Result<Self, Option<Vec<u8>>> {
        let message = Message::from_octets(bytes.to_vec()).ok().filter(|it| !it.header().qr()).ok_or(None)?;
        let question = message.sole_question().ok().filter(|_| bytes.len() <= MAX_DATAGRAM.into());
        let question = question.map(|it| (lower(it.qname().to_vec()), it.qtype(), it.qclass()));
        let Some((name, kind, class)) = question else {
            let mut refusal = MessageBuilder::new_vec();
            let header = refusal.header_mut();
            header.set_id(message.header().id());
            header.set_opcode(message.header().opcode());
            header.set_qr(true);
            header.set_rcode(Rcode::FORMERR);
            return Err(Some(refusal.finish()));
        };
        let edns = message.opt().map(|opt| (opt.version(), opt.udp_payload_size()));
        let query = Self { name, kind, transport, edns, message };
        let code = if query.message.header().opcode() != Opcode::QUERY {
            Rcode::NOTIMP
        } else if class != Class::IN || matches!(kind, Rtype::AXFR | Rtype::IXFR) {
            Rcode::REFUSED
        } else if edns.is_some_and(|(version, _)| version != 0) {
            // The code BADVERS lies wholly in the OPT record.
            Rcode::NOERROR
        } else {
            return Ok(query);
        };
        Err(Some(query.reply(&Answer::bare(code))))
    }

    /// The same question about another name.
    pub fn about(&self, name: &str) -> Option<Self> {
        let mut builder = MessageBuilder::new_vec().question();
        builder.header_mut().set_rd(true);
        builder.push((Name::vec_from_str(name).ok()?, self.kind)).ok()?;
        let mut builder = builder.additional();
        let size = builder.opt(|opt| {
            opt.set_udp_payload_size(MAX_DATAGRAM);
            Ok(())
        });
        Self::read(&size.map(|()| builder.finish()).ok()?, self.transport).ok()
    }

    /// The query as a resolver gets it, under an id that the client could not choose.
    pub fn onward(&self, id: u16) -> Vec<u8> {
        let mut message = self.message.clone();
        message.header_mut().set_id(id);
        message.into_octets()
    }

    /// A resolver's reply as the client gets it. `None` where it is no reply to [`Self::onward`].
    pub fn relayed(&self, id: u16, reply: &[u8]) -> Option<Vec<u8>> {
        let mut reply = Message::from_octets(reply.to_vec()).ok().filter(|it| it.header().id() == id)?;
        reply.header_mut().set_id(self.message.header().id());
        // A resolver that knows no EDNS refuses with a header alone.
        let is_bare_refusal = reply.header().qr() && reply.is_error() && reply.header_counts().qdcount() == 0;
        if !reply.is_answer(&self.message) && !is_bare_refusal {
            return None;
        }
        let too_long = || self.reply(&Answer { truncated: true, ..Answer::bare(reply.header().rcode()) });
        Some(if reply.as_slice().len() > self.limit() { too_long() } else { reply.into_octets() })
    }

    fn limit(&self) -> usize {
        match self.transport {
            Transport::Udp => self.edns.map_or(0, |(_, size)| size).clamp(PLAIN_DATAGRAM, MAX_DATAGRAM).into(),
            Transport::Tcp => u16::MAX.into(),
        }
    }

    /// As many records as fit, marked as truncated where some do not.
    pub fn reply(&self, answer: &Answer) -> Vec<u8> {
        let Ok(builder) = MessageBuilder::from_target(StaticCompressor::new(Vec::new()));
        let mut builder = builder.start_error(&self.message, answer.code);
        // The builder refuses to reach its limit.
        builder.set_push_limit(self.limit() + 1 - self.edns.map_or(0, |_| OPT_BYTES));
        // Clients take the first address, so each query gets another order.
        let mut records: Vec<_> = answer.records.iter().collect();
        let aliases = records.iter().take_while(|(_, data)| matches!(data, Data::Alias(_))).count();
        let turn = usize::from(self.message.header().id()).checked_rem(records.len() - aliases);
        records[aliases..].rotate_left(turn.unwrap_or(0));
        let is_whole = records.into_iter().all(|record| push(&mut builder, record).is_ok());
        let header = builder.header_mut();
        header.set_ra(true);
        header.set_aa(!answer.records.is_empty() || answer.authority.is_some());
        header.set_tc(answer.truncated || !is_whole);

        let mut builder = builder.authority();
        let _ = answer.authority.iter().try_for_each(|record| push(&mut builder, record));
        let mut builder = builder.additional();
        let _ = answer.extra.iter().filter(|_| is_whole).try_for_each(|record| push(&mut builder, record));
        if let Some((version, _)) = self.edns {
            builder.clear_push_limit();
            let _ = builder.opt(|opt| {
                opt.set_udp_payload_size(MAX_DATAGRAM);
                if version != 0 {
                    opt.set_rcode(OptRcode::BADVERS);
                }
                Ok(())
            });
        }
        builder.finish().into_target()
    }
}

/// Adds what a resolver said about the name at which an answer's aliases end.
pub fn extend(answer: &mut Answer, reply: Option<&[u8]>) {
    let reply = reply.and_then(|bytes| Message::from_octets(bytes).ok());
    answer.code = reply.as_ref().map_or(Rcode::SERVFAIL, |it| it.header().rcode());
    answer.truncated = reply.as_ref().is_some_and(|it| it.header().tc());
    for record in reply.iter().flat_map(|it| it.answer()).flatten().map_while(Result::ok) {
        let data = if let Ok(Some(it)) = record.to_record::<A>() {
            Data::Address(it.data().addr().into())
        } else if let Ok(Some(it)) = record.to_record::<Aaaa>() {
            Data::Address(it.data().addr().into())
        } else if let Ok(Some(it)) = record.to_record::<Cname<_>>() {
            Data::Alias(lower(it.data().cname().to_vec()))
        } else {
            continue;
        };
        answer.records.push((lower(record.owner().to_vec()), data));
    }
}

fn lower(name: Name<Vec<u8>>) -> String {
    name.to_string().to_ascii_lowercase()
}

/// A record with a name that DNS cannot hold, as an ExternalName may be, is left out.
fn push(section: &mut impl RecordSectionBuilder<Target>, (owner, data): &Record) -> Result<(), PushError> {
    let name = |text: &str| Name::vec_from_str(text).ok();
    let Some(owner) = name(owner) else { return Ok(()) };
    let pushed = match data {
        Data::Address(std::net::IpAddr::V4(ip)) => Some(section.push((owner, TTL, A::new(*ip)))),
        Data::Address(std::net::IpAddr::V6(ip)) => Some(section.push((owner, TTL, Aaaa::new(*ip)))),
        Data::Alias(target) => name(target).map(|it| section.push((owner, TTL, Cname::new(it)))),
        Data::Pointer(target) => name(target).map(|it| section.push((owner, TTL, Ptr::new(it)))),
        Data::Server { port, target } => name(target).map(|it| section.push((owner, TTL, Srv::new(0, 100, *port, it)))),
        Data::Text(text) => {
            Txt::<Vec<u8>>::build_from_slice(text.as_bytes()).ok().map(|it| section.push((owner, TTL, it)))
        }
        // No server copies this zone, so only the last figure has a reader.
        Data::Origin => {
            let origin = Soa::new(owner.clone(), owner.clone(), Serial(1), TTL, TTL, TTL, TTL);
            Some(section.push((owner, TTL, origin)))
        }
    };
    pushed.unwrap_or(Ok(()))
}
