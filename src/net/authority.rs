//! Makes keys and secrets: those that a new cluster is built around, and the one that a kubelet serves with.

use std::time::{Duration, SystemTime};

use rcgen::KeyUsagePurpose::{DigitalSignature, KeyCertSign, KeyEncipherment};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
};

use crate::base::failure::{Failure, Result};
use crate::base::secret::Secret;

const DAY: Duration = Duration::from_secs(24 * 60 * 60);
const TOKEN_CHARACTERS: &[u8] = b"0123456789abcdefghijklmnopqrstuvwxyz";

pub struct ClusterSecrets {
    pub ca: String,
    pub ca_key: Secret,
    pub token: Secret,
    pub certificate_key: Secret,
}

impl ClusterSecrets {
    pub fn generate() -> Result<Self> {
        let (ca, ca_key) = authority().map_err(|error| Failure::host(format!("cannot make a CA: {error}")))?;
        let token = Secret::new(format!("{}.{}", random_word(6)?, random_word(16)?));
        Ok(Self { ca, ca_key, token, certificate_key: Secret::new(hex::encode(random::<32>()?)) })
    }
}

/// The same name, kind of key and ten years as kubeadm's own.
fn authority() -> Result<(String, Secret), rcgen::Error> {
    // This machine's clock may be ahead of the nodes'.
    let (key, params) = (rsa_key()?, params("kubernetes", "kubernetes", DAY, 3650 * DAY)?);
    Ok((as_authority(params).self_signed(&key)?.pem(), Secret::new(key.serialize_pem())))
}

/// A chain and its key, with the names and dates that a kubelet gives its own. The CA's key is thrown away.
pub fn self_signed_server(host: &str) -> Result<(String, Secret)> {
    let (now, hour) = (jiff::Timestamp::now().as_second(), DAY / 24);
    let params = |name: String| params(&name, host, hour, 365 * DAY - hour);
    let make = || {
        let (key, ca_key, mut ca) =
            (rsa_key()?, KeyPair::generate()?, as_authority(params(format!("{host}-ca@{now}"))?));
        ca.subject_alt_names.clear();
        let mut server = params(format!("{host}@{now}"))?;
        server.is_ca = IsCa::ExplicitNoCa;
        server.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        server.use_authority_key_identifier_extension = true;
        let chain = server.signed_by(&key, &Issuer::from_params(&ca, &ca_key))?.pem() + &ca.self_signed(&ca_key)?.pem();
        Ok((chain, Secret::new(key.serialize_pem())))
    };
    make().map_err(|error: rcgen::Error| Failure::host(format!("cannot make a certificate: {error}")))
}

fn rsa_key() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_rsa_for(&rcgen::PKCS_RSA_SHA256, rcgen::RsaKeySize::_2048)
}

fn params(name: &str, host: &str, backdated: Duration, lasts: Duration) -> Result<CertificateParams, rcgen::Error> {
    let mut params = CertificateParams::new([host.to_owned()])?;
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.key_usages = vec![DigitalSignature, KeyEncipherment];
    (params.not_before, params.not_after) =
        ((SystemTime::now() - backdated).into(), (SystemTime::now() + lasts).into());
    Ok(params)
}

fn as_authority(mut params: CertificateParams) -> CertificateParams {
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages.push(KeyCertSign);
    params
}

fn random<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| Failure::host("the system gives no random numbers"))?;
    Ok(bytes)
}

fn random_word(length: usize) -> Result<String> {
    let mut word = String::new();
    while word.len() < length {
        // A number past the end is drawn again, since wrapping it would favour some characters.
        word.extend(TOKEN_CHARACTERS.get(usize::from(random::<1>()?[0] % 64)).copied().map(char::from));
    }
    Ok(word)
}
