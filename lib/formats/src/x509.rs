//! Reads the few fields of a certificate that holdfast acts on. Checking signatures is rustls's work.

use std::collections::BTreeSet;
use std::net::IpAddr;

use jiff::Timestamp;
use yasna::tags::{TAG_BMPSTRING, TAG_UTCTIME};
use yasna::{ASN1Error, ASN1ErrorKind, ASN1Result, BERReader, Tag};

use crate::Invalid;
use crate::renewal::Life;

pub const COMMON_NAME: &[u64] = &[2, 5, 4, 3];
pub const ORGANIZATION: &[u64] = &[2, 5, 4, 10];
/// Where Kubernetes keeps a user's UID.
pub const USER_UID: &[u64] = &[1, 3, 6, 1, 4, 1, 57683, 2];
const ALTERNATIVE_NAMES: &[u64] = &[2, 5, 29, 17];

#[derive(Clone, Debug, PartialEq)]
pub struct Certificate {
    subject: Vec<(Vec<u64>, String)>,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    /// The SubjectPublicKeyInfo, in DER.
    pub public_key: Vec<u8>,
    /// The DNS names and addresses.
    pub names: BTreeSet<String>,
}

impl Certificate {
    pub fn parse(der: &[u8]) -> Result<Self, Invalid> {
        let whole = |reader: BERReader| {
            reader.read_sequence(|parts| {
                let certificate = signed_part(parts.next())?;
                let (_algorithm, _signature) = (parts.next().read_der()?, parts.next().read_der()?);
                Ok(certificate)
            })
        };
        yasna::parse_ber(der, whole).map_err(|_| "not an X.509 certificate".into())
    }

    pub fn life(&self) -> Life {
        Life { not_before: self.not_before, not_after: self.not_after }
    }

    /// The subject's values of one attribute.
    pub fn subject(&self, attribute: &[u64]) -> Vec<String> {
        self.subject.iter().filter(|(kind, _)| kind == attribute).map(|(_, value)| value.clone()).collect()
    }
}

fn signed_part(reader: BERReader) -> ASN1Result<Certificate> {
    reader.read_sequence(|fields| {
        let _version = fields.read_optional(|it| it.read_tagged(Tag::context(0), |it| it.read_u8()))?;
        for _ in ["serial number", "algorithm", "issuer"] {
            fields.next().read_der()?;
        }
        let (not_before, not_after) = fields.next().read_sequence(|it| Ok((time(it.next())?, time(it.next())?)))?;
        let subject = fields.next().collect_sequence_of(|it| it.collect_set_of(attribute))?.concat();
        let (public_key, mut names) = (fields.next().read_der()?, BTreeSet::new());
        while let Some(field) = fields.read_optional(|it| it.read_tagged_der())? {
            if field.tag() == Tag::context(3) {
                names.extend(yasna::parse_ber(field.value(), |it| it.collect_sequence_of(extension))?.concat());
            }
        }
        Ok(Certificate { subject, not_before, not_after, public_key, names })
    })
}

fn invalid() -> ASN1Error {
    ASN1Error::new(ASN1ErrorKind::Invalid)
}

fn time(reader: BERReader) -> ASN1Result<Timestamp> {
    let field = reader.read_tagged_der()?;
    let text = str::from_utf8(field.value()).map_err(|_| invalid())?;
    let century = match field.tag() {
        TAG_UTCTIME if text < "50" => "20",
        TAG_UTCTIME => "19",
        _ => "",
    };
    let whole = format!("{century}{text}");
    let (date, clock) = whole.split_at_checked(8).ok_or_else(invalid)?;
    // The last day of 9999 stands for no end, and lies past the greatest timestamp.
    if date == "99991231" { Ok(Timestamp::MAX) } else { format!("{date}T{clock}").parse().map_err(|_| invalid()) }
}

fn attribute(reader: BERReader) -> ASN1Result<(Vec<u64>, String)> {
    reader.read_sequence(|parts| {
        let (kind, field) = (parts.next().read_oid()?, parts.next().read_tagged_der()?);
        let bytes = field.value();
        let text = if field.tag() == TAG_BMPSTRING {
            let units: Vec<u16> = bytes.as_chunks().0.iter().map(|pair| u16::from_be_bytes(*pair)).collect();
            String::from_utf16(&units).map_err(|_| invalid())?
        } else {
            // What is not UTF-8 is the old T.61 type, which holds Latin-1 in practice.
            String::from_utf8(bytes.into()).unwrap_or_else(|_| bytes.iter().copied().map(char::from).collect())
        };
        Ok((kind.components().clone(), text))
    })
}

/// The alternative names in an extension; any other has none.
fn extension(reader: BERReader) -> ASN1Result<Vec<String>> {
    reader.read_sequence(|parts| {
        let (kind, _critical) = (parts.next().read_oid()?, parts.read_optional(|it| it.read_bool())?);
        let value = parts.next().read_bytes()?;
        if kind.components() != ALTERNATIVE_NAMES {
            return Ok(Vec::new());
        }
        let names = yasna::parse_ber(&value, |it| it.collect_sequence_of(|it| it.read_tagged_der()))?;
        let text = |name: &yasna::models::TaggedDerValue| match (name.tag().tag_number, name.value()) {
            (2, bytes) => String::from_utf8(bytes.into()).ok(),
            (7, bytes) => (<[u8; 4]>::try_from(bytes).map(IpAddr::from))
                .or(<[u8; 16]>::try_from(bytes).map(IpAddr::from))
                .ok()
                .map(|address| address.to_string()),
            _ => None,
        };
        Ok(names.iter().filter_map(text).collect())
    })
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DnType, KeyPair, PublicKeyData, date_time_ymd};

    use super::*;

    fn sample(key: &KeyPair) -> Vec<u8> {
        let mut params = CertificateParams::new(["edge-1", "10.0.0.1", "fd00::1"].map(String::from)).unwrap();
        params.distinguished_name.push(DnType::CommonName, "zoë");
        params.distinguished_name.push(DnType::OrganizationName, "ops");
        (params.not_before, params.not_after) = (date_time_ymd(1999, 2, 3), date_time_ymd(2051, 4, 5));
        params.self_signed(key).unwrap().der().to_vec()
    }

    #[test]
    fn the_subject_dates_key_and_names_are_read() {
        let key = KeyPair::generate().unwrap();
        let read = Certificate::parse(&sample(&key)).unwrap();
        assert_eq!([read.subject(COMMON_NAME), read.subject(ORGANIZATION)], [["zoë"], ["ops"]]);
        assert_eq!(format!("{} {}", read.not_before, read.not_after), "1999-02-03T00:00:00Z 2051-04-05T00:00:00Z");
        assert_eq!(read.public_key, key.subject_public_key_info());
        assert_eq!(Vec::from_iter(read.names), ["10.0.0.1", "edge-1", "fd00::1"]);
    }

    #[test]
    fn a_cut_certificate_is_an_error_and_a_damaged_one_never_a_panic() {
        let der = sample(&KeyPair::generate().unwrap());
        for at in 0..der.len() {
            assert!(Certificate::parse(&der[..at]).is_err());
            for byte in [0, 0x80, 0x88, 0xff] {
                let _ = Certificate::parse(&[&der[..at], &[byte], &der[at + 1..]].concat());
            }
        }
    }
}
