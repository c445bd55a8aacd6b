//! Any file is either measured or has no bound, and a measured one is never free to transcribe.

use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Method};
use tollgate::base::money::Money;
use tollgate::provider::{Endpoint, ModelCall, known_service};

use super::models::quote;

const HOST: &str = "api.openai.com";
const BOUNDARY: &[u8] = b"--boundary";
const START: &[u8] = b"--boundary\r\nContent-Disposition: form-data; name=\"model\"\r\n\r\nwhisper-1\r\n\
    --boundary\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a\"\r\n\r\n";

pub fn check(file: &[u8]) {
    let endpoint =
        known_service(HOST).unwrap().endpoint(HOST, &Method::POST, "/v1/audio/transcriptions", false);
    let Endpoint::Model(route) = endpoint else { panic!("transcription is {endpoint:?}") };
    let kind = HeaderValue::from_static("multipart/form-data; boundary=boundary");
    let form = [START, file, b"\r\n--boundary--\r\n"].concat();

    match ModelCall::parse(&route, &HeaderMap::from_iter([(CONTENT_TYPE, kind)]), form.into()) {
        Ok(call) => assert!(quote(&call).worst_case(0) > Money::ZERO),
        Err(why) => assert!(file.windows(BOUNDARY.len()).any(|bytes| bytes == BOUNDARY), "{why}"),
    }
}
