//! Random names, hashes, and the one cryptography library behind them and TLS.

use std::cell::RefCell;

use aws_lc_rs::digest::{Context, SHA256};

pub type Hash = [u8; 32];

pub fn tls_provider() -> std::sync::Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::aws_lc_rs::default_provider().into()
}

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    if aws_lc_rs::rand::fill(&mut bytes).is_err() {
        // Continuing without randomness would hand out guessable tokens.
        std::process::abort();
    }
    bytes
}

/// Lower-case letters and digits without look-alikes: five bits a character, safe in a URL, shell or header.
pub fn random_text(length: usize) -> String {
    std::iter::repeat_with(random_bytes::<32>).flatten().take(length).map(letter).collect()
}

fn letter(random: u8) -> char {
    char::from(b"0123456789abcdefghjkmnpqrstvwxyz"[usize::from(random % 32)])
}

/// A public name such as `run_7m2k9x4q1b8c`. It is no secret.
pub fn new_id(kind: &str) -> String {
    const LENGTH: usize = 12;
    thread_local! {
        /// Random bytes are fetched in batches, since every request needs an id and each call to the generator is slow.
        static SPARE: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
    }
    SPARE.with_borrow_mut(|spare| {
        if spare.len() < LENGTH {
            spare.extend(random_bytes::<{ 64 * LENGTH }>());
        }
        let mut id = String::with_capacity(kind.len() + 1 + LENGTH);
        id.extend([kind, "_"]);
        id.extend(spare.drain(spare.len() - LENGTH..).map(letter));
        id
    })
}

/// SHA-256 over the parts, each preceded by its length so that no two lists give the same input.
pub fn hash<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Hash {
    let mut context = Context::new(&SHA256);
    // Each call into the library costs as much as hashing a block, so short parts are gathered.
    let mut gathered = Vec::with_capacity(256);
    for part in parts {
        gathered.extend((part.len() as u64).to_be_bytes());
        if part.len() <= 64 {
            gathered.extend_from_slice(part);
        } else {
            context.update(&gathered);
            context.update(part);
            gathered.clear();
        }
    }
    context.update(&gathered);
    let mut hash = [0; 32];
    hash.copy_from_slice(context.finish().as_ref());
    hash
}

/// Compares without revealing, by the time taken, where two secrets differ.
pub fn same_secret(a: &[u8], b: &[u8]) -> bool {
    aws_lc_rs::constant_time::verify_slices_are_equal(a, b).is_ok()
}
