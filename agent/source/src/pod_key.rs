//! Makes the key for a pod's certificate. ring can make neither an RSA key nor one on P-521.

use holdfast_formats::{Invalid, invalid};
use p521::ecdsa::signature::Signer;
use p521::ecdsa::{DerSignature, SigningKey};
use p521::elliptic_curve::Generate;
use p521::pkcs8::{EncodePrivateKey, LineEnding};
use rcgen::{CertificateParams, DistinguishedName, KeyPair};
use x509_cert::der::Encode;
use x509_cert::der::asn1::{BitString, ObjectIdentifier};
use x509_cert::request::{CertReq, CertReqInfo};
use x509_cert::spki::{AlgorithmIdentifierOwned, SubjectPublicKeyInfoOwned};

const ECDSA_WITH_SHA512: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.10045.4.3.4");

pub struct PodKey {
    /// PKCS#8.
    pub pem: String,
    /// The empty PKCS#10 request that proves its possession.
    pub stub: Vec<u8>,
}

/// Blocks: an RSA key takes seconds.
pub fn generate(kind: &str) -> Result<PodKey, Invalid> {
    let pair = match kind {
        "ECDSAP256" => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256),
        "ECDSAP384" => KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384),
        "ECDSAP521" => return on_p521(),
        "ED25519" => ed25519(),
        "RSA3072" => KeyPair::try_from(rsa(3072)?),
        "RSA4096" => KeyPair::try_from(rsa(4096)?),
        _ => return Err(invalid!("{kind:?} is not a type of key")),
    };
    let pair = pair.map_err(Invalid::of)?;
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    let stub = params.serialize_request(&pair).map_err(Invalid::of)?.der().to_vec();
    Ok(PodKey { pem: pair.serialize_pem(), stub })
}

fn ed25519() -> Result<KeyPair, rcgen::Error> {
    // ring writes version 2 of PKCS#8, which OpenSSL cannot read. Both have the seed after a head of this length.
    const VERSION_1: &[u8; 16] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
    let made = KeyPair::generate_for(&rcgen::PKCS_ED25519)?.serialize_der();
    KeyPair::try_from([VERSION_1, made.get(16..48).unwrap_or_default()].concat())
}

fn rsa(bits: usize) -> Result<Vec<u8>, Invalid> {
    let key = rsa::PrivateKey::new(&mut getrandom::SysRng, bits).map_err(Invalid::of)?;
    Ok(key.to_pkcs8_der().map_err(Invalid::of)?.as_bytes().to_vec())
}

fn on_p521() -> Result<PodKey, Invalid> {
    let key = SigningKey::try_generate().map_err(Invalid::of)?;
    let info = CertReqInfo {
        version: Default::default(),
        subject: Default::default(),
        public_key: SubjectPublicKeyInfoOwned::from_key(key.verifying_key()).map_err(Invalid::of)?,
        attributes: Default::default(),
    };
    let signature: DerSignature = key.try_sign(&info.to_der().map_err(Invalid::of)?).map_err(Invalid::of)?;
    let request = CertReq {
        info,
        algorithm: AlgorithmIdentifierOwned { oid: ECDSA_WITH_SHA512, parameters: None },
        signature: BitString::from_bytes(signature.as_bytes()).map_err(Invalid::of)?,
    };
    let pem = key.to_pkcs8_pem(LineEnding::LF).map_err(Invalid::of)?.to_string();
    Ok(PodKey { pem, stub: request.to_der().map_err(Invalid::of)? })
}
