//! Password hashes: Argon2id for a password set here, and RabbitMQ's own for one that was imported.

use argon2::{Argon2, Params, Version};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256, Sha512};
use subtle::ConstantTimeEq;

use crate::Error;

/// Part of the stored format. Other costs would be another variant.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Algorithm {
    #[default]
    Sha256,
    Sha512,
    /// 19 MiB, two passes, one lane.
    Argon2id,
}

impl Algorithm {
    /// The sizes of the salt and of the digest.
    fn sizes(self) -> (usize, usize) {
        match self {
            Self::Sha256 => (4, 32),
            Self::Sha512 => (4, 64),
            Self::Argon2id => (16, 32),
        }
    }

    fn digest(self, salt: &[u8], password: &[u8]) -> Vec<u8> {
        match self {
            Self::Sha256 => Sha256::new_with_prefix(salt).chain_update(password).finalize().to_vec(),
            Self::Sha512 => Sha512::new_with_prefix(salt).chain_update(password).finalize().to_vec(),
            Self::Argon2id => {
                let costs = Params::new(19 << 10, 2, 1, None).expect("the costs are valid");
                let mut digest = vec![0; self.sizes().1];
                Argon2::new(argon2::Algorithm::Argon2id, Version::V0x13, costs)
                    .hash_password_into(password, salt, &mut digest)
                    .expect("the sizes are valid");
                digest
            }
        }
    }
}

/// Stands for one guess at one hash, so that its outcome can be remembered. It is never stored.
#[derive(Clone, Copy)]
pub struct Fingerprint([u8; 32]);

impl PartialEq for Fingerprint {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

/// The default matches no password. Part of the stored format.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Password {
    algorithm: Algorithm,
    /// The salt, and then the digest.
    hash: Box<[u8]>,
}

impl Password {
    /// In bytes.
    pub const LONGEST: usize = 1024;

    /// Checks a password that is to be set. The error does not repeat it.
    pub fn check(password: &str) -> Result<(), String> {
        if !(1..=Self::LONGEST).contains(&password.len()) || password.contains('\0') {
            return Err(format!("a password has 1 to {} bytes, and no NUL", Self::LONGEST));
        }
        Ok(())
    }

    /// Slow on purpose, so never call it on the engine's thread.
    pub fn new(password: &str) -> Result<Self, Error> {
        let mut salt = vec![0; Algorithm::Argon2id.sizes().0];
        getrandom::fill(&mut salt).map_err(Error::random)?;
        Ok(Self::salted(Algorithm::Argon2id, &salt, password))
    }

    /// The default user's password is no secret, so a slow hash would guard nothing.
    pub fn guest() -> Self {
        Self::salted(Algorithm::Sha256, &[0; 4], "guest")
    }

    fn salted(algorithm: Algorithm, salt: &[u8], password: &str) -> Self {
        Self { algorithm, hash: [salt, &algorithm.digest(salt, password.as_bytes())].concat().into() }
    }

    /// Nothing, if the hash is neither empty nor of the algorithm's size.
    pub fn from_hash(algorithm: Algorithm, hash: &[u8]) -> Option<Self> {
        let (salt, digest) = algorithm.sizes();
        match hash.len() {
            0 => Some(Self::default()),
            length => (length == salt + digest).then(|| Self { algorithm, hash: hash.into() }),
        }
    }

    pub fn algorithm(&self) -> Algorithm {
        self.algorithm
    }

    pub fn hash(&self) -> &[u8] {
        &self.hash
    }

    pub fn is_slow(&self) -> bool {
        self.algorithm == Algorithm::Argon2id
    }

    pub fn matches(&self, guess: &[u8]) -> bool {
        let parts = self.hash.split_at_checked(self.algorithm.sizes().0);
        parts.is_some_and(|(salt, digest)| self.algorithm.digest(salt, guess).ct_eq(digest).into())
    }

    /// Takes as long whatever the algorithm, so that a refusal does not tell which users exist.
    pub fn matches_slowly(&self, guess: &[u8]) -> bool {
        if !self.is_slow() {
            std::hint::black_box(Algorithm::Argon2id.digest(&[0; 16], guess));
        }
        self.matches(guess)
    }

    pub fn fingerprint(&self, guess: &[u8]) -> Fingerprint {
        let hasher = Sha256::new_with_prefix([self.hash.len() as u8]);
        Fingerprint(hasher.chain_update(&self.hash).chain_update(guess).finalize().into())
    }
}
