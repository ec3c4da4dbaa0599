//! Reads the few fields of a certificate that holdfast acts on. Checking signatures is rustls's work.

use std::collections::BTreeSet;
use std::net::IpAddr;

use jiff::Timestamp;
use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::der::asn1::{Any, BmpString, ObjectIdentifier};
use x509_cert::der::{self, Decode, Encode, Tag, Tagged};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::time::Time;

use crate::Invalid;
use crate::renewal::Life;

pub const COMMON_NAME: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.4.3");
pub const ORGANIZATION: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.4.10");
/// Where Kubernetes keeps a user's UID.
pub const USER_UID: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.57683.2");

#[derive(Clone, Debug, PartialEq)]
pub struct Certificate {
    subject: Vec<(ObjectIdentifier, String)>,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    /// The SubjectPublicKeyInfo, in DER.
    pub public_key: Vec<u8>,
    /// The DNS names and addresses.
    pub names: BTreeSet<String>,
}

impl Certificate {
    pub fn parse(der: &[u8]) -> Result<Self, Invalid> {
        Self::read(der).map_err(|_| "not an X.509 certificate".into())
    }

    fn read(der: &[u8]) -> der::Result<Self> {
        // Go takes serial numbers that the stricter profile refuses.
        let certificate = CertificateInner::<Raw>::from_der(der)?;
        let signed = certificate.tbs_certificate();
        let names = signed.get_extension::<SubjectAltName>()?.map(|(_, all)| all.0).unwrap_or_default();
        Ok(Self {
            subject: signed.subject().iter().map(|it| Ok((it.oid, text(&it.value)?))).collect::<der::Result<_>>()?,
            not_before: timestamp(signed.validity().not_before),
            not_after: timestamp(signed.validity().not_after),
            public_key: signed.subject_public_key_info().to_der()?,
            names: names.iter().filter_map(host).collect(),
        })
    }

    pub fn life(&self) -> Life {
        Life { not_before: self.not_before, not_after: self.not_after }
    }

    /// The subject's values of one attribute.
    pub fn subject(&self, attribute: ObjectIdentifier) -> Vec<String> {
        self.subject.iter().filter(|(kind, _)| *kind == attribute).map(|(_, value)| value.clone()).collect()
    }
}

/// The last day of 9999 stands for no end, and lies past the greatest timestamp.
fn timestamp(time: Time) -> Timestamp {
    Timestamp::UNIX_EPOCH.checked_add(time.to_unix_duration()).unwrap_or(Timestamp::MAX)
}

fn text(value: &Any) -> der::Result<String> {
    match value.tag() {
        Tag::BmpString => Ok(value.decode_as::<BmpString>()?.to_string()),
        // It holds Latin-1 in practice, and Go reads it so.
        Tag::TeletexString => Ok(encoding_rs::mem::decode_latin1(value.value()).into_owned()),
        _ => Ok(str::from_utf8(value.value())?.into()),
    }
}

fn host(name: &GeneralName) -> Option<String> {
    match name {
        GeneralName::DnsName(name) => Some(name.to_string()),
        GeneralName::IpAddress(octets) => {
            let v4 = <[u8; 4]>::try_from(octets.as_bytes()).map(IpAddr::from);
            let v6 = <[u8; 16]>::try_from(octets.as_bytes()).map(IpAddr::from);
            Some(v4.or(v6).ok()?.to_string())
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use rcgen::{CertificateParams, DnType, DnValue, KeyPair, PublicKeyData, date_time_ymd};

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
    fn a_long_serial_number_a_name_in_utf_16_and_a_life_with_no_end_are_read() {
        let mut params = CertificateParams::default();
        params.serial_number = Some(vec![0x7f; 32].into());
        params.distinguished_name.push(DnType::CommonName, DnValue::BmpString("zoë".try_into().unwrap()));
        (params.not_before, params.not_after) = (date_time_ymd(1970, 1, 1), date_time_ymd(9999, 12, 31));
        let read = Certificate::parse(params.self_signed(&KeyPair::generate().unwrap()).unwrap().der()).unwrap();
        assert_eq!(read.subject(COMMON_NAME), ["zoë"]);
        assert_eq!((read.not_before, read.not_after), (Timestamp::UNIX_EPOCH, Timestamp::MAX));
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
