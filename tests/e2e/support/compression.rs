//! Each `Content-Encoding` that Tollgate reads.

use async_compression::tokio::write::{BrotliEncoder, GzipEncoder, ZlibEncoder, ZstdEncoder};
use tokio::io::AsyncWriteExt;

pub const ENCODINGS: [&str; 4] = ["gzip", "deflate", "br", "zstd"];

pub async fn compressed(encoding: &str, content: &[u8]) -> Vec<u8> {
    compressed_in_pieces(encoding, [content]).await.concat()
}

/// One stream, flushed after each piece. The last of the result ends the stream.
pub async fn compressed_in_pieces(encoding: &str, pieces: impl IntoIterator<Item = &[u8]>) -> Vec<Vec<u8>> {
    macro_rules! with {
        ($encoder:ident) => {{
            let (mut encoder, mut output) = ($encoder::new(Vec::new()), Vec::new());
            for piece in pieces {
                encoder.write_all(piece).await.unwrap();
                encoder.flush().await.unwrap();
                output.push(std::mem::take(encoder.get_mut()));
            }
            encoder.shutdown().await.unwrap();
            output.push(encoder.into_inner());
            output
        }};
    }
    match encoding {
        "gzip" => with!(GzipEncoder),
        "deflate" => with!(ZlibEncoder),
        "br" => with!(BrotliEncoder),
        "zstd" => with!(ZstdEncoder),
        other => panic!("{other} is no encoding"),
    }
}
